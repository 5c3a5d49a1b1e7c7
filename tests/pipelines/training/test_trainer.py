import pytest
import torch

from lpsearch.blocks.backbones import TimmBackbone
from lpsearch.pipelines.models.device import ComputeDevice
from lpsearch.pipelines.models.serialization import load_model
from lpsearch.pipelines.training.job import run_training_job
from lpsearch.pipelines.training.trainer import Trainer, freeze_early_layers

from ...support.training_jobs import build_job


def test_only_layers_up_to_stride_8_are_frozen():
    backbone = TimmBackbone("resnet18", pretrained=False)
    freeze_early_layers(backbone, (64, 64))
    trainable = {name.split(".")[1] for name, w in backbone.named_parameters() if w.requires_grad}
    assert trainable == {"layer3", "layer4"}


@pytest.mark.slow
def test_saved_batch_norm_statistics_match_final_weights(data, tmp_path):
    """After two steps, running averages would still be close to their initial values."""
    job = build_job(data, tmp_path, epochs=1)
    run_training_job(job)
    trainer = Trainer(job.candidate, job.seed, data, ComputeDevice("cpu"), fetch_weights=False)
    detector, _ = load_model(tmp_path)
    batch_norm = next(m for m in detector.modules() if isinstance(m, torch.nn.BatchNorm2d))
    activations = []
    batch_norm.register_forward_pre_hook(lambda _, inputs: activations.append(inputs[0]))
    for images, _ in trainer.data_loader.iter_batches(job.seed, 0):
        detector(images)
    expected = torch.cat(activations).mean((0, 2, 3))
    torch.testing.assert_close(batch_norm.running_mean, expected, rtol=0.05, atol=0.01)
