"""Profiles an architecture: complexity, inference cost and training speed, with random weights."""

import logging
import math
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from msgspec import Struct
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from ...blocks.config import Candidate
from ...blocks.detector import Detector
from ...blocks.errors import InputError
from ...blocks.layers import Conv
from ..data.config import DEFAULT_PREPROCESSING, Preprocessing
from ..data.frame_spec import FrameSpec
from ..data.image_cache import CachedDataset
from ..data.input_shape import InputShape, compute_input_shape
from ..energy import Model, Target, Workload
from ..export.converters.conversion import ConversionError, convert_model, require_converter
from ..export.metadata import ExportMetadata
from ..export.onnx_exporter import write_onnx
from ..export.onnx_model import read_onnx_properties
from ..export.quantization.quantizer import convert_to_int8
from ..models.complexity import count_complexity
from ..models.cuda_graph import WARM_UP_CALLS, CudaGraphRunner
from ..models.device import ComputeDevice, select_device
from ..models.precision import Precision
from ..runtimes.registry import Runtime
from ..training.job import measure_seconds_per_image
from ..utils.serialization import compute_digest
from .measurement import GraphSpec, Measurement


class ModelArtifact(NamedTuple):
    """A model file to measure. Only `path` is known for a file that lpsearch did not build.

    Attributes:
        path: The file.
        graph: Its specification, with which a GPU can run it without ONNX Runtime.
        params: The parameter count.
        gflops: The GFLOPs of one inference.
        shape: The input shape.
        frame: The frame to measure, which requires `shape`. None measures the network alone.
        precision: The file's precision, if lpsearch built it.
        preprocessing: Selects the resizing of `frame`.
        third_party: See `Model`.
    """

    path: Path
    graph: GraphSpec | None = None
    params: int | None = None
    gflops: float | None = None
    shape: InputShape | None = None
    frame: FrameSpec | None = None
    precision: Precision = Precision.FP32
    preprocessing: Preprocessing = DEFAULT_PREPROCESSING
    third_party: dict[str, Any] | None = None


def build_artifact(
    graph: GraphSpec,
    directory: Path,
    precision: Precision = Precision.FP32,
    runtime: Runtime = Runtime.ONNX_RUNTIME,
) -> ModelArtifact:
    """Export `graph` with random weights into `directory`, and count its complexity.

    Unlike `measure_artifacts`, this does not need an idle device.

    Raises:
        InputError: It cannot be converted to `precision` for `runtime`.
    """
    detector, shape = _build_untrained_detector(graph)
    path = directory / f"{compute_digest(graph)}.onnx"
    write_onnx(detector, shape, path)
    return convert_artifact(
        ModelArtifact(path, graph, *count_complexity(detector, shape), shape), precision, runtime
    )


def convert_artifact(
    artifact: ModelArtifact, precision: Precision, runtime: Runtime
) -> ModelArtifact:
    """Convert the fp32 ONNX `artifact` beside it. Only its cost matters, so noise calibrates it."""
    assert artifact.shape
    path, images = artifact.path, None
    if precision == Precision.INT8:
        image_shape = 1, artifact.shape.height, artifact.shape.width, 3
        images = np.random.default_rng(0).integers(256, size=image_shape, dtype=np.uint8)
    if runtime != Runtime.ONNX_RUNTIME:
        directory, properties = (
            path.with_suffix(f".{precision}.{runtime}"),
            read_onnx_properties(onnx.load(path)),
        )
        path = convert_model(path, directory, images, runtime, properties)
    elif images is not None:
        path = path.with_suffix(".int8.onnx")
        path.write_bytes(convert_to_int8(artifact.path, images, (0,)).SerializeToString())
    return artifact._replace(path=path, precision=precision)


def list_usable_runtimes(target: Target, on_skip: Callable[[str], None]) -> list[Runtime]:
    """Return the `runtimes` of `target` that this machine can convert for, and report the others.

    Raises:
        InputError: There is none.
    """
    usable, errors = [], []
    for runtime in target.runtimes:
        try:
            require_converter(runtime)
            usable.append(runtime)
        except InputError as error:
            errors.append(error)
    if not usable:
        raise errors[0]
    for error in errors:
        on_skip(str(error))
    return usable


def select_runtime(target: Target, graph: GraphSpec, on_message: Callable[[str], None]) -> None:
    """Set the runtime of `target` to the usable one in which `graph` needs the least energy."""
    target.runtime, *others = runtimes = list_usable_runtimes(target, on_message)
    if not others:
        return
    with tempfile.TemporaryDirectory() as directory:
        source, artifacts = build_artifact(graph, Path(directory)), {}
        for runtime in runtimes:
            with suppress(ConversionError):
                artifacts[runtime] = convert_artifact(source, Precision.FP32, runtime)
        measurements = measure_artifacts([*artifacts.values()], target, precise=True)
    energies = {name: m.reading.energy_mj for name, m in zip(artifacts, measurements, strict=True)}
    target.runtime = min(energies, key=energies.__getitem__, default=target.runtime)
    listing = ", ".join(f"{name} {energy:.3g} mJ" for name, energy in energies.items())
    on_message(f"Using {target.runtime}, as a typical candidate takes: {listing}.")


def load_artifact(path: Path, metadata: ExportMetadata) -> ModelArtifact:
    """Return the exported file at `path`, which has `metadata`, as an artifact."""
    complexity = metadata.params, metadata.gflops
    return ModelArtifact(
        path,
        None,
        *complexity,
        metadata.shape,
        precision=metadata.dtype,
        preprocessing=metadata.preprocessing,
    )


def measure_artifacts(
    artifacts: Sequence[ModelArtifact], target: Target, precise: bool
) -> list[Measurement]:
    """Measure `artifacts` together on `target`. See `Target.measure` for `precise` and errors."""
    models = [_build_target_model(artifact, target.info.name) for artifact in artifacts]
    return [
        Measurement(artifact.params, artifact.gflops, target.info, reading, precise)
        for artifact, reading in zip(artifacts, target.measure(models, precise), strict=True)
    ]


def measure_network_and_frame(
    artifacts: Sequence[ModelArtifact], target: Target, precise: bool
) -> list[tuple[Measurement, Measurement | None]]:
    """Like `measure_artifacts`, but return a network and a frame measurement of each artifact.

    The second is None if the artifact has no `frame` or `target` cannot measure one.
    """
    has_frame = [bool(artifact.frame) and not target.frame_warning for artifact in artifacts]
    networks = [artifact._replace(frame=None) for artifact in artifacts]
    measurements = measure_artifacts([*networks, *compress(artifacts, has_frame)], target, precise)
    frames = iter(measurements[len(networks) :])
    return [(measurements[i], next(frames) if flag else None) for i, flag in enumerate(has_frame)]


def _build_target_model(artifact: ModelArtifact, device: str) -> Model:
    build_cuda_graph = artifact.graph and partial(_build_cuda_workload, artifact.graph, device)
    image_size = artifact.shape.image_size if artifact.shape else 0
    return Model(
        artifact.path,
        build_cuda_graph,
        artifact.frame,
        image_size,
        artifact.preprocessing,
        artifact.third_party,
    )


@torch.no_grad()
def _build_untrained_detector(graph: GraphSpec) -> tuple[Detector, InputShape]:
    torch.manual_seed(0)
    detector = Detector(graph.architecture, graph.num_classes)
    multiple = detector.find_size_multiple() if graph.is_resized else detector.strides[-1]
    shape = compute_input_shape(graph.architecture.image_size, graph.aspect, multiple)
    # Without real batch statistics, activations vanish with depth, which changes their cost.
    for layer in detector.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    detector.train()(torch.rand(2, min(shape.height, 256), min(shape.width, 256), 3) * 255)
    return detector.eval(), shape


def fold_batch_norms(detector: Detector) -> None:
    """Fold each `Conv`'s batch norm into its convolution. `detector` must be in evaluation mode."""
    for block in [layer for layer in detector.modules() if isinstance(layer, Conv)]:
        block[0], block[1] = fuse_conv_bn_eval(block[0], block[1]), nn.Identity()  # pyright: ignore


@torch.no_grad()
def _build_cuda_workload(graph: GraphSpec, device: str) -> Workload:
    """Fold batch norm and capture a CUDA graph, so that no Python runs between kernels."""
    detector, shape = _build_untrained_detector(graph)
    fold_batch_norms(detector)
    compute = ComputeDevice(select_device(device))
    compute.move_module(detector)
    image = torch.randint(256, (1, shape.height, shape.width, 3), dtype=torch.uint8)
    runner = CudaGraphRunner(detector)
    for _ in range(WARM_UP_CALLS + 1):
        runner(compute.to_memory_format(image.to(compute.device)))

    def replay_graph(count: int) -> None:
        for _ in range(count):
            runner.replay()
        compute.synchronize()

    return replay_graph


class ProfilingJob(Struct, frozen=True):
    """The input of `profile_candidate`.

    Attributes:
        candidate: The candidate to profile.
        data: The dataset on which training is timed.
        device: The training device.
        output_directory: Where to write the artifacts. None if its graph is already measured.
        max_seconds_per_image: The training time per image above which timing stops early.
        micro_batch_count: The minimum number of micro-batches per batch.
        precisions: Those to build an artifact in.
        runtime: The runtime to build them for.
    """

    candidate: Candidate
    data: CachedDataset
    device: str
    output_directory: Path | None
    max_seconds_per_image: float = math.inf
    micro_batch_count: int = 1
    precisions: tuple[Precision, ...] = (Precision.FP32,)
    runtime: Runtime = Runtime.ONNX_RUNTIME


class ProfilingResult(NamedTuple):
    """The artifacts, if the job had an `output_directory`, and the training time per image."""

    artifacts: list[ModelArtifact]
    seconds_per_image: float


def profile_candidate(job: ProfilingJob) -> ProfilingResult:
    """Time the training of `job.candidate`, and build its artifacts.

    There is no INT8 artifact if quantization fails, as it can for a custom block.

    Raises:
        ValueError: The candidate is invalid. It is not an `InputError`, which would end the study.
    """
    candidate, data, directory = job.candidate, job.data, job.output_directory
    graph = GraphSpec(candidate.architecture, len(data.classes), data.aspect)
    try:
        seconds = measure_seconds_per_image(
            candidate, data, job.device, job.max_seconds_per_image, job.micro_batch_count
        )
        source = directory and build_artifact(graph, directory)
        artifacts = [convert_artifact(source, Precision.FP32, job.runtime)] if source else []
    except InputError as error:
        raise ValueError(str(error)) from error
    if source and Precision.INT8 in job.precisions:
        try:
            artifacts.append(convert_artifact(source, Precision.INT8, job.runtime))
        except Exception:  # ONNX Runtime's exceptions have no common base class
            logging.getLogger(__name__).debug("Quantization failed", exc_info=True)
    return ProfilingResult(artifacts, seconds)
