"""Conversion to the QuantizeLinear/DequantizeLinear (QDQ) form, which runtimes fuse to INT8."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import NodeProto

from ..graph_editor import GraphEditor, get_attribute
from .calibration import QuantizationParams, is_constant_conv
from .stem import PIXEL_TENSOR

# Without VNNI, x86 sums pairs of products in int16, and 2 * 255 * 64 is the largest sum that fits.
MAX_WEIGHT = 64
MAX_DEPTHWISE_WEIGHT = 127  # depthwise kernels widen before they accumulate
MAX_BIAS = 2**30


def decompose_hard_swish(graph: GraphEditor) -> None:
    """Replace each HardSwish in `graph`, which has no integer kernel, by x * HardSigmoid(x)."""
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if node.op_type == "HardSwish":
            (x,), (y,) = node.input, node.output
            gate = graph.add_node("HardSigmoid", [x], f"{y}/gate", alpha=1 / 6)
            graph.add_node("Mul", [x, gate], y)
        else:
            graph.nodes.append(node)


def insert_qdq_nodes(
    graph: GraphEditor, integer_nodes: list[NodeProto], params: dict[str, QuantizationParams]
) -> None:
    """Quantize the weights of `integer_nodes` and the activations in `params`, editing `graph`."""
    conv_outputs = {node.output[0] for node in integer_nodes if is_constant_conv(graph, node)}
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        if node.output[0] in conv_outputs:
            _quantize_weights(graph, node, params[node.input[0]].scale)
        if node.output[0] in params and _is_torch_hard_sigmoid(node):
            _add_integer_hard_sigmoid(graph, node.input[0], node.output[0])
            continue
        graph.nodes.append(node)
        for index, name in enumerate(node.output):
            if name in params and name != PIXEL_TENSOR:
                node.output[index] = f"{name}/float"
                _add_qdq_pair(graph, name, params[name], params[name])


def _quantize_weights(graph: GraphEditor, conv: NodeProto, input_scale: float) -> None:
    """Quantize the weights of `conv` symmetrically per output channel, and its bias to int32."""
    weights, bias = graph.get_conv_parameters(conv)
    is_depthwise = weights.shape[:2] == (get_attribute(conv, "group", 1), 1) and len(weights) > 1
    max_weight = MAX_DEPTHWISE_WEIGHT if is_depthwise else MAX_WEIGHT
    scales = np.abs(weights).reshape(len(weights), -1).max(1) / max_weight
    scales = np.maximum(scales, np.abs(bias) / input_scale / MAX_BIAS).clip(min=1e-12)
    name, bias_scales = conv.output[0], scales * np.float32(input_scale)
    conv.input[1:] = [
        _add_integer_constant(graph, f"{name}/weights", (weights.T / scales).T, scales, np.int8),
        _add_integer_constant(graph, f"{name}/bias", bias / bias_scales, bias_scales, np.int32),
    ]


def _is_torch_hard_sigmoid(node: NodeProto) -> bool:
    coefficients = get_attribute(node, "alpha", 0.2), get_attribute(node, "beta", 0.5)
    return node.op_type == "HardSigmoid" and np.allclose(coefficients, (1 / 6, 0.5))


def _add_integer_hard_sigmoid(graph: GraphEditor, x: str, y: str) -> None:
    """Add y = clip(x + 3, 0, 6) / 6. uint8 saturation clips, and the second scale divides."""
    three = _add_integer_constant(graph, f"{y}/three", 1, 3, np.uint8)
    graph.add_node("Add", [x, three], f"{y}/float")
    _add_qdq_pair(graph, y, QuantizationParams(6 / 255, 0), QuantizationParams(1 / 255, 0))


def _add_qdq_pair(
    graph: GraphEditor, name: str, quantize: QuantizationParams, dequantize: QuantizationParams
) -> None:
    """Add nodes that quantize the tensor `{name}/float`, and dequantize the result as `name`."""
    inputs = [f"{name}/float", *_add_params(graph, f"{name}/quantize", *quantize, np.uint8)]
    quantized = graph.add_node("QuantizeLinear", inputs, f"{name}/quantized")
    inputs = [quantized, *_add_params(graph, name, *dequantize, np.uint8)]
    graph.add_node("DequantizeLinear", inputs, name)


def _add_integer_constant(
    graph: GraphEditor, name: str, values: NDArray | int, scales: ArrayLike, dtype: type
) -> str:
    quantized = graph.add_constant(f"{name}/quantized", np.rint(values), dtype)
    params = _add_params(graph, name, scales, np.zeros_like(scales), dtype)
    return graph.add_node("DequantizeLinear", [quantized, *params], name, axis=0)


def _add_params(
    graph: GraphEditor, name: str, scale: ArrayLike, zero_point: ArrayLike, dtype: type
) -> tuple[str, str]:
    scale_name = graph.add_constant(f"{name}/scale", scale, np.float32)
    return scale_name, graph.add_constant(f"{name}/zero_point", zero_point, dtype)
