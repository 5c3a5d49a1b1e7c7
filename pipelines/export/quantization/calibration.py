"""Selection of the activations to quantize, and calibration of their scales and zero points."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto

from ...runtimes.onnx_runtime import open_session
from ...runtimes.session import InferenceSession
from ..graph_editor import GraphEditor
from .stem import PIXEL_TENSOR

PASSTHROUGH_OPS = {"MaxPool", "Reshape", "Resize", "Slice", "Split", "Transpose", "Unsqueeze"}
REQUANTIZING_OPS = {"Add", "Concat", "GlobalAveragePool", "HardSigmoid", "Mul", "Sigmoid"}
# Hard swish and SiLU, identified by their input's consumers, are about zero below these values, so
# no quantization levels are spent there.
LOWER_BOUNDS: dict[tuple[str, ...], float] = {("HardSigmoid", "Mul"): -3.1, ("Mul", "Sigmoid"): -7}
RANGE_QUANTILE = 0.9  # over images, so that one outlier does not coarsen the scale


class QuantizationParams(NamedTuple):
    """Affine quantization: real value = (quantized value - zero_point) * scale."""

    scale: float
    zero_point: int


def select_integer_nodes(graph: GraphEditor, float_conv_count: int) -> list[NodeProto]:
    """Select the nodes between the first `float_conv_count` convolutions and the head's last ones.

    The head's last convolutions and the box decoding always need more than 8 bits of precision.
    """
    decoder_tensors, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if decoder_tensors.isdisjoint(node.output):
            nodes.append(node)
        elif node.op_type != "Conv":
            decoder_tensors.update(node.input)
    nodes.reverse()
    conv_indices = [index for index, node in enumerate(nodes) if is_constant_conv(graph, node)]
    return nodes[conv_indices[min(float_conv_count, len(conv_indices) - 1)] :]


def is_constant_conv(graph: GraphEditor, node: NodeProto) -> bool:
    """Return whether `node` is a convolution whose weights and bias are constants of `graph`."""
    return node.op_type == "Conv" and all(name in graph.constants for name in node.input[1:])


def open_in_memory_session(model: ModelProto) -> InferenceSession:
    """Open a single-threaded CPU session for `model`."""
    return open_session(model.SerializeToString(), "cpu", 0, 1)  # pyright: ignore[reportArgumentType]


def calibrate_activations(
    graph: GraphEditor, nodes: list[NodeProto], images: Iterable[NDArray[np.uint8]]
) -> dict[str, QuantizationParams]:
    """Calibrate per-tensor, asymmetric uint8 quantization from the activations' ranges.

    Args:
        graph: The float graph.
        nodes: The result of `select_integer_nodes`.
        images: Letterboxed images, each (height, width, 3).

    Returns:
        The parameters of each quantized activation, by tensor name.
    """
    groups = _group_tensors(graph, nodes)
    session = open_in_memory_session(graph.build_model(list(groups)))
    image_extents = [
        [(-tensor.min(), tensor.max()) for tensor in session.run(None, {"images": image[None]})]
        for image in images
    ]
    quantiles = np.quantile(image_extents, RANGE_QUANTILE, axis=0).clip(min=0)
    extents, consumers = dict(zip(groups, quantiles, strict=True)), graph.find_consumers()
    params = {}
    for name, group in groups.items():
        below_zero, above_zero = np.max([extents[member] for member in group], axis=0).tolist()
        for member in group:
            if bound := LOWER_BOUNDS.get(tuple(sorted(node.op_type for node in consumers[member]))):
                below_zero = min(below_zero, -bound)
        scale = 1.0 if name == PIXEL_TENSOR else max(below_zero + above_zero, 1e-4) / 255
        params[name] = QuantizationParams(scale, round(below_zero / scale))
    return params


def _group_tensors(graph: GraphEditor, nodes: list[NodeProto]) -> dict[str, set[str]]:
    """Map each quantized tensor to those that share its parameters through `PASSTHROUGH_OPS`."""
    groups: dict[str, set[str]] = {}
    for node in nodes:
        inputs = [name for name in node.input if name and name not in graph.constants]
        is_quantized = all(name in groups for name in inputs)
        if is_quantized and node.op_type in PASSTHROUGH_OPS:
            groups[inputs[0]].update(node.output)
            groups |= dict.fromkeys(node.output, groups[inputs[0]])
        elif is_constant_conv(graph, node) or (is_quantized and node.op_type in REQUANTIZING_OPS):
            for name in *inputs, graph.find_fused_activation(node).output[0]:
                groups.setdefault(name, {name})
    return groups
