"""A graph rewrite that feeds the uint8 input directly to the first convolution."""

import numpy as np
from numpy.typing import NDArray

from ..graph_editor import GraphEditor, get_attribute

PIXEL_TENSOR = "pixels"  # the dequantized input, whose scale is 1.0
PACK_SIZE = 4  # horizontally adjacent pixels
NHWC_TO_NCHW, NCHW_TO_NHWC = [0, 3, 1, 2], [0, 2, 3, 1]


def fold_input_normalization(graph: GraphEditor, height: int, width: int) -> None:
    """Fold the input normalization into the first convolution, if that is its only consumer.

    Integer kernels need a multiple of 4 input channels, so 4 adjacent RGB pixels are packed into
    one pixel of 12 channels, and the output is unpacked likewise. In the NHWC layout both steps are
    reshapes that copy no data. A stem with an unsupported geometry is left unchanged.

    Args:
        graph: The graph to edit.
        height: The input's height in pixels.
        width: The input's width in pixels.
    """
    consumers = graph.find_consumers()
    chain = [consumers["images"][0]]
    while len(chain) < 5 and len(successors := consumers[chain[-1].output[0]]) == 1:
        chain += successors
    if [node.op_type for node in chain] != ["Cast", "Transpose", "Mul", "Add", "Conv"]:
        return
    *_, multiply, add, conv = chain
    stride_y, stride_x = get_attribute(conv, "strides")
    top, left, bottom, right = get_attribute(conv, "pads")
    weights, bias = graph.get_conv_parameters(conv)
    kernel_height, kernel_width = weights.shape[2:]
    is_dense = get_attribute(conv, "group") == 1 and get_attribute(conv, "dilations") == [1, 1]
    has_same_padding = (width + left + right - kernel_width) // stride_x + 1 == width / stride_x
    if not (is_dense and has_same_padding and PACK_SIZE % stride_x == 0 and width % PACK_SIZE == 0):
        return

    # All color channels share one zero point, and the bias absorbs the per-channel remainder.
    scale, shift = (graph.constants[node.input[1]] for node in (multiply, add))
    zero_point = round(float(np.mean(-shift / scale)))
    bias = bias + (weights * (zero_point * scale + shift)).sum((1, 2, 3))
    weights, left, right = _pack_kernel(weights * scale, stride_x, left)

    last = graph.find_fused_activation(conv)
    other_nodes = [node for node in graph.nodes if all(node is not old for old in (*chain, last))]
    graph.nodes = []
    x = _add_reshape(graph, "images", [1, height, width // PACK_SIZE, 3 * PACK_SIZE])
    dequantize_inputs = [
        graph.add_node("Transpose", [x], "stem/nchw", perm=NHWC_TO_NCHW),
        graph.add_constant("images/scale", 1, np.float32),
        graph.add_constant("images/zero_point", zero_point, np.uint8),
    ]
    inputs = [
        graph.add_node("DequantizeLinear", dequantize_inputs, PIXEL_TENSOR),
        graph.add_constant("packed/weights", weights, np.float32),
        graph.add_constant("packed/bias", np.tile(bias, PACK_SIZE // stride_x), np.float32),
    ]
    strides, pads = [stride_y, 1], [top, left, bottom, right]
    x = graph.add_node("Conv", inputs, "stem", strides=strides, pads=pads)
    if last is not conv:
        x = graph.add_node(last.op_type, [x, *last.input[1:]], "stem/activated")
    x = graph.add_node("Transpose", [x], "stem/nhwc", perm=NCHW_TO_NHWC)
    output_height = (height + top + bottom - kernel_height) // stride_y + 1
    x = _add_reshape(graph, x, [1, output_height, -1, len(bias)])
    graph.add_node("Transpose", [x], last.output[0], perm=NHWC_TO_NCHW)
    graph.nodes += other_nodes


def _pack_kernel(weights: NDArray, stride: int, padding: int) -> tuple[NDArray, int, int]:
    """Return the equivalent kernel for packed pixels, and its left and right padding."""
    out_channels, _, height, width = weights.shape
    left = -(-padding // PACK_SIZE)
    right = (PACK_SIZE - stride + width - 1 - padding) // PACK_SIZE
    packed_width = left + 1 + right
    kernels = np.zeros((PACK_SIZE // stride, out_channels, 3, height, packed_width * PACK_SIZE))
    for index, kernel in enumerate(kernels):
        start = left * PACK_SIZE - padding + index * stride
        kernel[..., start : start + width] = weights
    kernels = kernels.reshape(-1, 3, height, packed_width, PACK_SIZE).transpose(0, 4, 1, 2, 3)
    return kernels.reshape(-1, 3 * PACK_SIZE, height, packed_width), left, right


def _add_reshape(graph: GraphEditor, x: str, shape: list[int]) -> str:
    shape_name = graph.add_constant(f"{x}/shape", shape, np.int64)
    return graph.add_node("Reshape", [x, shape_name], f"{x}/reshaped")
