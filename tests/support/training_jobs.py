"""Training jobs that finish in about a second."""

import torch

from lpsearch.blocks import PRESETS, apply_overrides
from lpsearch.pipelines.models.metadata import WEIGHTS_FILE
from lpsearch.pipelines.models.serialization import read_tensors
from lpsearch.pipelines.training.job import TrainingJob


def build_candidate(preset="plain", **overrides):
    defaults = {"image_size": 64, "epochs": 3, "width": 0.25, "neck_width": 16}
    return apply_overrides(PRESETS[preset], defaults | overrides)


def build_job(data, output_directory, preset="plain", device="cpu", **overrides):
    return TrainingJob(build_candidate(preset, **overrides), 0, data, output_directory, device)


def assert_same_weights(*jobs):
    weights = (read_tensors(job.output_directory / WEIGHTS_FILE) for job in jobs)
    torch.testing.assert_close(*weights, rtol=0, atol=0)
