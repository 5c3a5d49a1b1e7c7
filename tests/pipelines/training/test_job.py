import pytest
import torch
from msgspec.structs import replace

from lpsearch.pipelines.data.image_cache import cache_images
from lpsearch.pipelines.models.serialization import load_model
from lpsearch.pipelines.training.checkpoint import read_training_record
from lpsearch.pipelines.training.job import (
    _add_energy_source,
    _select_eval_epochs,
    measure_seconds_per_image,
    run_training_job,
)
from lpsearch.pipelines.training.trainer import Trainer

from ...support.training_jobs import build_job

pytestmark = pytest.mark.slow

DEVICES = ["cpu", "cuda:0"] if torch.cuda.is_available() else ["cpu"]


def test_training_converges_and_leaves_only_model_files(trained_model):
    _, record = load_model(trained_model)
    assert record.accuracy.map50 > 0.15
    assert record.history[-1].loss < record.history[0].loss
    assert 0 < record.history[0].train_energy_j < record.history[-1].train_energy_j
    file_names = sorted(file.name for file in trained_model.iterdir())
    assert file_names == ["model.json", "model.safetensors", "model.splits.json"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("head", ["anchor", "free"])
def test_training_on_crops_detects_small_objects(painted_set, tmp_path, head, device):
    corners = [(37 * n % 1200, 91 * n % 680) for n in range(16)]
    scenes = [(1280, 720, [(0, (x, y, x + 30 + x % 9, y + 28))]) for x, y in corners]
    data = cache_images(painted_set(scenes), [640])
    overrides = {"image_size": 640, "epochs": 25, "batch_size": 4, "head": head}
    record = run_training_job(build_job(data, tmp_path, device=device, **overrides))
    assert (record.shape.height, record.shape.width) == (384, 640)
    assert record.accuracy.map50 > 0.8


def test_divergence_raises_and_saves_no_model(data, tmp_path):
    with pytest.raises(FloatingPointError, match="diverged"):
        run_training_job(build_job(data, tmp_path, learning_rate=1e30))
    assert not (tmp_path / "model.json").exists()


@pytest.mark.parametrize(
    ("new_source", "expected"),
    [("nvml", "nvml"), ("rapl", "nvml and rapl"), ("estimate", "estimate")],
)
def test_resumed_run_names_both_energy_sources(trained_model, new_source, expected):
    record = replace(read_training_record(trained_model), energy_source="nvml", energy_device="A")
    resumed = _add_energy_source(record, new_source, "B")
    assert (resumed.energy_source, resumed.energy_device) == (expected, "A and B")


@pytest.mark.parametrize(("scores_full_curve", "expected"), [(False, [3]), (True, [1, 2, 3])])
def test_expensive_evaluations_run_only_with_scores_full_curve(job, scores_full_curve, expected):
    history = run_training_job(replace(job, scores_full_curve=scores_full_curve)).history
    assert [epoch for epoch, record in enumerate(history, 1) if record.accuracy] == expected


@pytest.mark.parametrize(
    ("epochs", "until_epoch", "expected"),
    [(32, 10, {4, 10}), (32, 11, {4, 8, 11}), (24, 7, {3, 7}), (24, 8, {3, 6, 8}), (24, 1, {1})],
)
def test_evaluation_is_skipped_within_half_an_interval_of_last_epoch(
    data, tmp_path, epochs, until_epoch, expected
):
    job = replace(build_job(data, tmp_path, epochs=epochs), until_epoch=until_epoch)
    assert _select_eval_epochs(job, train_count=1000, val_count=1) == expected


def test_timing_stops_after_first_step_only_above_limit(job, monkeypatch):
    steps = []
    monkeypatch.setattr(Trainer, "_train_step", lambda *_: steps.append(None))
    assert measure_seconds_per_image(job.candidate, job.data, "cpu", max_seconds_per_image=0) > 0
    assert len(steps) == 1
    steps.clear()
    assert measure_seconds_per_image(job.candidate, job.data, "cpu") > 0
    assert 3 <= len(steps) <= 6
