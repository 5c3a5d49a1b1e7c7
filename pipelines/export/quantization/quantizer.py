"""Calibration, conversion and evaluation of a model's INT8 variant."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace
from numpy.typing import NDArray

from ....blocks.errors import InputError
from ...data.image_cache import CachedDataset
from ...evaluation.evaluator import Network, evaluate_network, letterbox_batch
from ...evaluation.results import Accuracy
from ...models.precision import Precision
from ...runtimes.onnx_runtime import onnxruntime
from ..graph_editor import GraphEditor
from ..metadata import ExportMetadata
from ..onnx_model import (
    open_model_file,
    read_onnx_membership,
    resolve_onnx_path,
    save_onnx_model,
    wrap_onnx_session,
)
from .calibration import calibrate_activations, open_in_memory_session, select_integer_nodes
from .qdq import decompose_hard_swish, insert_qdq_nodes
from .stem import fold_input_normalization

CALIBRATION_IMAGE_COUNT = 64
COMPARISON_IMAGE_COUNT = 16
# Activations have one scale per tensor. In some pretrained stems one channel's range is 100 times
# the others', which would round to zero, so this many leading convolutions may stay in float.
FLOAT_CONV_COUNTS = (0, 2, 8)
ACCEPTABLE_ERROR = 0.1  # the relative L2 error of the scores
MIN_ERROR_REDUCTION = 1.5  # the factor that justifies more float convolutions


def quantize_model(model: Path, data: CachedDataset, output_path: Path) -> Accuracy:
    """Write the INT8 variant of a model.

    Args:
        model: A trained directory, an export directory or an fp32 ONNX file from lpsearch.
        data: Its training split, cached at the trained size, is used for calibration. Its
            validation split is cached at the model's input size.
        output_path: The ONNX file to write.

    Returns:
        The variant's accuracy on the validation split, which is also stored in its metadata.

    Raises:
        InputError: `model` is already quantized.
    """
    session, metadata = open_model_file(fp32_path := resolve_onnx_path(model))
    if metadata.dtype != Precision.FP32:
        raise InputError(f"{model} is {metadata.dtype} already. Pass its fp32 trial instead.")
    if getattr(session, "is_raw", False):
        raise InputError(f"{model} ends at the head's convolutions. Pass its trial instead.")
    shape, membership = metadata.shape, read_onnx_membership(session, fp32_path)
    validation = data.open_split("val", shape.image_size)
    variant = convert_to_int8(fp32_path, select_calibration_images(data, metadata))
    accuracy = evaluate_network(_load_network(variant), shape, validation)
    metadata = replace(
        metadata, dtype=Precision.INT8, accuracy=accuracy, fp32_accuracy=metadata.accuracy
    )
    save_onnx_model(variant, metadata, membership, output_path)
    return accuracy


def select_calibration_images(data: CachedDataset, metadata: ExportMetadata) -> NDArray[np.uint8]:
    """Return a seeded sample of the training images of `data`, as inputs of the model."""
    train = data.open_split("train", metadata.candidate.architecture.image_size)
    indices = np.random.default_rng(0).permutation(len(train))[:CALIBRATION_IMAGE_COUNT].tolist()
    return letterbox_batch(map(train.get_image, indices), metadata.shape)[0]


def convert_to_int8(
    path: Path, images: NDArray[np.uint8], float_conv_counts: Sequence[int] = FLOAT_CONV_COUNTS
) -> onnx.ModelProto:
    """Quantize a model, keeping as few convolutions in float as its score error allows.

    Args:
        path: An fp32 ONNX file.
        images: (N, height, width, 3) Letterboxed calibration images.
        float_conv_counts: The numbers of leading float convolutions to try, in order.
    """
    model, comparison_images = load_simplified_model(path), images[:COMPARISON_IMAGE_COUNT]
    _, expected_scores = _load_network(model)(comparison_images)
    attempts: list[tuple[onnx.ModelProto, float]] = []
    for float_conv_count in float_conv_counts:
        graph = GraphEditor(model)
        if float_conv_count == 0:
            fold_input_normalization(graph, *images.shape[1:3])
        decompose_hard_swish(graph)
        nodes = select_integer_nodes(graph, float_conv_count)
        insert_qdq_nodes(graph, nodes, calibrate_activations(graph, nodes, images))
        _, scores = _load_network(variant := graph.build_model())(comparison_images)
        error = np.linalg.norm(scores - expected_scores) / np.linalg.norm(expected_scores)
        attempts.append((variant, float(error)))
        if error < ACCEPTABLE_ERROR:
            break
    max_error = MIN_ERROR_REDUCTION * min(error for _, error in attempts)
    return next(variant for variant, error in attempts if not error > max_error)  # accepts NaN


def _load_network(model: onnx.ModelProto) -> Network:
    return wrap_onnx_session(open_in_memory_session(model))


def load_simplified_model(path: Path) -> onnx.ModelProto:
    """Load `path` with constants folded, and batch norm and padding fused into convolutions."""
    with tempfile.TemporaryDirectory() as directory:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(Path(directory, "simplified.onnx"))
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        return onnx.load(options.optimized_model_filepath)
