"""The parameters and FLOPs of any ONNX file, by the convention of `count_complexity`."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from ..models.precision import Precision

WEIGHT_INDICES = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}  # among the node's inputs
MATRIX_PRODUCTS = "MatMul", "MatMulInteger", "QLinearMatMul"


def inspect_onnx_complexity(path: Path, width: int, height: int) -> tuple[int, float, Precision]:
    """Return the parameter count, GFLOPs and precision of `path` for one `width` x `height` image.

    FLOPs are twice the multiply-adds of convolutions and matrix products whose shapes are known.
    """
    model = onnx.load(path)
    for value in model.graph.input:
        for dimension, size in zip(
            value.type.tensor_type.shape.dim, (1, 3, height, width), strict=False
        ):
            dimension.dim_value = dimension.dim_value or size
    del model.graph.value_info[:]
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    values = *graph.input, *graph.value_info, *graph.output
    shapes = {v.name: [size.dim_value for size in v.type.tensor_type.shape.dim] for v in values}
    shapes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    parameter_count = sum(math.prod(tensor.dims) for tensor in graph.initializer)
    gflops = 2e-9 * sum(_count_multiply_adds(node, shapes) for node in graph.node)
    is_quantized = any("Quantize" in node.op_type for node in graph.node)
    return parameter_count, gflops, Precision.INT8 if is_quantized else Precision.FP32


def _count_multiply_adds(node: onnx.NodeProto, shapes: Mapping[str, Sequence[int]]) -> int:
    output_count = math.prod(shapes.get(node.output[0], [0]))
    if node.op_type in WEIGHT_INDICES:
        return output_count * math.prod(
            shapes.get(node.input[WEIGHT_INDICES[node.op_type]], [0, 0])[1:]
        )
    if node.op_type in (*MATRIX_PRODUCTS, "Gemm"):
        return output_count * (shapes.get(node.input[0]) or [0])[-1]
    return 0
