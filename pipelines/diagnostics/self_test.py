"""Runs a tiny model through the steps of a trial, to detect a broken installation in seconds."""

import tempfile
import traceback
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from msgspec import Struct

from ...blocks.errors import InputError
from ..energy import Target

IMAGE_SIZE = 64
# One epoch of 8 images is four steps: on a GPU, the fourth captures the CUDA graph.
TRAIN_IMAGE_COUNT, VALIDATION_IMAGE_COUNT = 8, 4
OVERRIDES = {"width": 0.25, "neck_width": 16, "batch_size": 2, "epochs": 1}


class StepFailure(Struct, frozen=True):
    step: str
    error: str
    traceback: str | None  # None for an `InputError` that wraps no other exception


class SelfTestResult(Struct, frozen=True):
    passed: tuple[str, ...]  # step names, in order
    failure: StepFailure | None  # the steps after it did not run


def run_self_test(
    device: str | None, target: Target | None, extra_steps: Iterable[str] = ()
) -> SelfTestResult:
    """Build, train, count, export and run a tiny model, until a step fails.

    Args:
        device: Where to train, as in `--device`. None selects a GPU if there is one.
        target: Where to run and measure the export. None omits that step.
        extra_steps: A generator that yields each further step's name before it runs that step.
    """
    steps: list[str] = []
    with tempfile.TemporaryDirectory() as directory:
        try:
            for step in chain(_run_steps(Path(directory), device, target), extra_steps):
                steps.append(step)
        except InputError as error:
            traceback_text = traceback.format_exc() if error.__cause__ else None
            failure = StepFailure(steps.pop(), str(error), traceback_text)
        except Exception as error:
            message = f"{type(error).__name__}: {error}"
            failure = StepFailure(steps.pop(), message, traceback.format_exc())
        else:
            failure = None
    return SelfTestResult(tuple(steps), failure)


def _run_steps(directory: Path, device: str | None, target: Target | None) -> Iterator[str]:
    """Yield each step's name before it runs. Imports are part of the step that needs them."""
    yield "build"
    from ...blocks import PRESETS, Detector, apply_overrides
    from ..data.config import DataChoice
    from ..data.image_cache import cache_images
    from ..data.synthetic import get_synthetic_dataset

    source = DataChoice(str(get_synthetic_dataset(TRAIN_IMAGE_COUNT, VALIDATION_IMAGE_COUNT)))
    data = cache_images(source.load(), [IMAGE_SIZE])
    candidate = apply_overrides(PRESETS["plain"], OVERRIDES | {"image_size": IMAGE_SIZE})
    detector = Detector(candidate.architecture, len(data.classes))

    yield "train"
    from ..models.device import select_device
    from ..training.job import TrainingJob, run_training_job

    model_directory, export_directory = directory / "model", directory / "export"
    job = TrainingJob(candidate, 0, data, model_directory, select_device(device))
    training = run_training_job(job)

    yield "count"
    from ..models.complexity import count_complexity

    count_complexity(detector, training.shape)

    yield "export"
    from ..export.bundle import export_model
    from ..export.onnx_model import resolve_onnx_path

    export_model(model_directory, export_directory, source)

    if target:
        yield "run"
        from ..profiling.measurement import GraphSpec
        from ..profiling.profiler import ModelArtifact, measure_artifacts

        graph = GraphSpec(candidate.architecture, len(data.classes), data.aspect)
        artifact = ModelArtifact(resolve_onnx_path(export_directory), graph)
        measure_artifacts([artifact], target, precise=False)
