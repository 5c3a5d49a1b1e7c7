import pytest
import torch
from msgspec.structs import replace

from lpsearch.blocks import InputError
from lpsearch.pipelines.training.checkpoint import CHECKPOINT_FILE, read_training_record
from lpsearch.pipelines.training.job import run_training_job
from lpsearch.pipelines.utils.system import get_core_count

from ...support.training_jobs import assert_same_weights, build_job

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("preset", "optimizer"), [("plain", "muon"), ("shuffle-dw-wiou", "adamw")])
def test_resumed_run_has_same_weights_as_uninterrupted_run(data, tmp_path, preset, optimizer):
    uninterrupted = build_job(data, tmp_path / "uninterrupted", preset, optimizer=optimizer)
    resumed = replace(uninterrupted, output_directory=tmp_path / "resumed")
    run_training_job(uninterrupted)
    assert len(run_training_job(replace(resumed, until_epoch=1)).history) == 1
    assert len(run_training_job(resumed).history) == 3
    assert_same_weights(uninterrupted, resumed)


@pytest.mark.skipif(get_core_count() < 2, reason="needs two cores")
def test_resumed_run_uses_thread_count_of_checkpoint(job, tmp_path):
    uninterrupted = replace(job, output_directory=tmp_path / "uninterrupted")
    previous_count = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        run_training_job(uninterrupted)
        run_training_job(replace(job, until_epoch=1))
        torch.set_num_threads(2)
        run_training_job(job)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(previous_count)
    assert_same_weights(job, uninterrupted)


def test_checkpoint_of_different_run_is_rejected_and_preserved(data, tmp_path):
    run_training_job(replace(build_job(data, tmp_path), until_epoch=1))
    with pytest.raises(InputError, match="another training run, with loss ciou, not wiou"):
        run_training_job(build_job(data, tmp_path, loss="wiou"))
    assert len(read_training_record(tmp_path).history) == 1


def test_newer_or_corrupt_checkpoint_is_rejected(job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("lpsearch.pipelines.models.serialization.FORMAT_VERSION", 99)
        run_training_job(replace(job, until_epoch=1))
    with pytest.raises(InputError, match=r"format version 99.*Upgrade"):
        run_training_job(job)
    (job.output_directory / CHECKPOINT_FILE).write_bytes(b"\0" * 100)
    with pytest.raises(InputError, match=r"checkpoint\.safetensors is damaged"):
        run_training_job(job)
