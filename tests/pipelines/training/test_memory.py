import pytest
import torch
from msgspec.structs import replace

from lpsearch.blocks import ATTENTION, apply_overrides
from lpsearch.pipelines.models.device import ComputeDevice
from lpsearch.pipelines.training.checkpoint import read_metadata
from lpsearch.pipelines.training.job import run_training_job
from lpsearch.pipelines.training.trainer import Trainer

from ...support.training_jobs import assert_same_weights, build_candidate

pytestmark = pytest.mark.slow


def add_memory_limit(job, monkeypatch, max_batch_size, error):
    """Return `job` with a block that raises `error` for more than `max_batch_size` images."""

    class MemoryLimit(torch.nn.Module):
        def forward(self, x):
            if len(x) > max_batch_size:
                raise error
            return x

    monkeypatch.setitem(ATTENTION, "limited", lambda channels: MemoryLimit())
    return replace(job, candidate=apply_overrides(job.candidate, {"attention": "limited"}))


@pytest.mark.parametrize("head", ["anchor", "free"])
def test_micro_batching_preserves_gradients_when_batch_norm_is_frozen(data, head):
    candidate, compute = build_candidate(head=head, loss="wiou"), ComputeDevice("cpu")
    compute.bf16 = False

    def run_one_step(count):
        trainer = Trainer(candidate, 0, data, compute, fetch_weights=False, micro_batch_count=count)
        trainer.detector.eval()
        trainer.optimizer.step = lambda: None
        images, targets = next(trainer.data_loader.iter_batches(0, 0))
        trainer._train_step(images, *targets)
        gradients = [weight.grad for weight in trainer.detector.parameters()]
        return [trainer.get_epoch_loss(), trainer.box_loss.mean_miss, *gradients]

    torch.testing.assert_close(run_one_step(1), run_one_step(3), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("error", [MemoryError(), torch.OutOfMemoryError("Tried to allocate")])
def test_micro_batch_count_grows_until_it_fits_and_is_kept_on_resume(
    job, error, monkeypatch, tmp_path
):
    job = add_memory_limit(job, monkeypatch, 4, error)
    run_training_job(replace(job, until_epoch=1))
    assert read_metadata(job.output_directory).micro_batch_count == 4
    run_training_job(add_memory_limit(job, monkeypatch, 99, error))
    uninterrupted = replace(job, output_directory=tmp_path / "uninterrupted", micro_batch_count=4)
    run_training_job(uninterrupted)
    assert_same_weights(job, uninterrupted)


def test_out_of_memory_at_smallest_micro_batch_raises_memory_error(job, monkeypatch):
    job = add_memory_limit(job, monkeypatch, 0, RuntimeError("CUDA error: out of memory"))
    with pytest.raises(MemoryError, match="smallest micro-batch size, 2: CUDA error"):
        run_training_job(job)
