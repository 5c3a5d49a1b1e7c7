"""Tracing of a detector to ONNX. The graph includes input normalization and box decoding."""

import io
import json
import warnings
from pathlib import Path

import onnx
import torch
from msgspec.structs import asdict

from ...blocks.detector import Detector
from ..data.image_cache import CachedDataset
from ..data.input_shape import InputShape, compute_input_shape
from ..data.membership import read_membership
from ..energy import IR_VERSION, OPSET
from ..evaluation.evaluator import evaluate_network
from ..models.complexity import count_complexity
from ..models.device import ComputeDevice
from ..models.precision import Precision
from ..models.serialization import load_model
from ..models.torch_network import wrap_torch_network
from .graph_editor import get_attribute
from .metadata import ExportMetadata
from .onnx_model import save_onnx_model


def write_onnx(detector: Detector, shape: InputShape, path: Path) -> None:
    """Trace `detector` at `shape`, and write it to `path` with the metadata that conversion needs.

    The input `images` is uint8 RGB (1, height, width, 3). The outputs are `boxes` (1, N, 4), as
    x1, y1, x2, y2 in input pixels, and `scores` (1, N, classes).
    """
    path.write_bytes(_trace_detector(detector, shape).SerializeToString())


def write_trained_onnx(
    directory: Path, path: Path, input_size: int | None = None, data: CachedDataset | None = None
) -> None:
    """Trace the trained model in `directory`, and write it to `path` with its metadata.

    Args:
        directory: The trained directory.
        path: The ONNX file to write.
        input_size: The longer side of the input. The default is the trained size.
        data: Cached at `input_size`. It is required if training did not score that size.
    """
    detector, training = load_model(directory)
    shape, accuracy = training.shape, training.accuracy
    if input_size:
        shape = compute_input_shape(input_size, training.aspect, detector.find_size_multiple())
        if not (accuracy := training.size_accuracies.get(input_size)) and data:
            network = wrap_torch_network(detector, ComputeDevice("cpu"))
            accuracy = evaluate_network(network, shape, data.open_split("val", input_size))
    assert accuracy
    metadata = ExportMetadata(
        training.classes,
        shape,
        Precision.FP32,
        training.candidate,
        training.seed,
        *count_complexity(detector, shape),
        accuracy,
        training.preprocessing,
        training.frame,
        is_agreement=bool(training.data and training.data.is_model_labeled),
    )
    model = _trace_detector(detector, shape)
    save_onnx_model(model, metadata, read_membership(directory), path)


def _trace_detector(detector: Detector, shape: InputShape) -> onnx.ModelProto:
    example_input = torch.zeros(1, shape.height, shape.width, 3, dtype=torch.uint8)
    buffer = io.BytesIO()
    # The TorchScript exporter is ten times as fast as Dynamo's, and writes opsets that old devices
    # support. It warns that it is deprecated, and that shapes become constants, which is intended.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            detector.eval(),
            (example_input,),
            buffer,  # pyright: ignore[reportArgumentType]
            input_names=["images"],
            output_names=["boxes", "scores"],
            opset_version=OPSET,
            dynamo=False,
        )
    model = onnx.load_from_string(buffer.getvalue())
    model.ir_version = IR_VERSION
    for node in model.graph.node:
        # GlobalAveragePool is equivalent, and has blocked-layout and INT8 kernels in ONNX Runtime.
        is_pooling = get_attribute(node, "axes") == [2, 3] and get_attribute(node, "keepdims", 1)
        if node.op_type == "ReduceMean" and is_pooling:
            node.op_type = "GlobalAveragePool"
            del node.attribute[:]
    for key, value in {"shape": asdict(shape), "head": detector.head.describe_decoding()}.items():
        if value:
            model.metadata_props.add(key=key, value=json.dumps(value))
    return model
