"""The raw graph: a float NCHW input, and the head's convolutions as outputs.

Accelerator compilers, NCNN and LiteRT take this form. `runtimes/adapters.py` decodes its outputs.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, helper

from ...runtimes.onnx_runtime import RAW_INPUT
from ..graph_editor import GraphEditor, get_attribute
from ..quantization.quantizer import load_simplified_model


def extract_raw_graph(path: Path) -> ModelProto:
    """Return the raw graph of the fp32 ONNX file `path`, with the shape of every tensor.

    The input is RGB from 0 to 255. The outputs are `level0` and so on, from fine to coarse.
    """
    source = load_simplified_model(path)
    graph = GraphEditor(source)
    _, height, width, _ = (
        size.dim_value for size in source.graph.input[0].type.tensor_type.shape.dim
    )
    _replace_normalization(graph)
    producers = {name: node for node in graph.nodes for name in node.output}
    convs = {conv.output[0]: conv for conv in _iter_last_convs(graph.outputs[0], producers)}
    names = [f"level{index}" for index in range(len(convs))]
    for conv, name in zip(convs.values(), names, strict=True):
        conv.output[0] = name
    model = graph.build_model(names)
    model.graph.input[0].CopyFrom(
        helper.make_tensor_value_info(RAW_INPUT, TensorProto.FLOAT, [1, 3, height, width])
    )
    return onnx.shape_inference.infer_shapes(model, strict_mode=True)


def _iter_last_convs(name: str, producers: dict[str, NodeProto]) -> Iterator[NodeProto]:
    """Yield the nearest convolutions upstream of the tensor `name`, in the order of its inputs."""
    if (node := producers.get(name)) and node.op_type == "Conv":
        yield node
    elif node:
        for source in node.input:
            yield from _iter_last_convs(source, producers)


def _replace_normalization(graph: GraphEditor) -> None:
    """Feed `RAW_INPUT` to the normalization, and fold its scale into a dense first convolution."""
    consumers = graph.find_consumers()
    chain = [consumers["images"][0]]
    while chain[-1].op_type != "Mul":
        chain += consumers[chain[-1].output[0]][:1]
    multiply = chain[-1]
    multiply.input[0] = RAW_INPUT
    (add,) = consumers[multiply.output[0]]
    conv, *others = consumers[add.output[0]]
    if add.op_type != "Add" or others or conv.op_type != "Conv" or get_attribute(conv, "group") > 1:
        return
    scale, shift = (graph.constants[node.input[1]] for node in (multiply, add))
    conv.input[1] = graph.add_constant(
        "stem/weights", graph.constants[conv.input[1]] * scale, np.float32
    )
    if shift.any():  # padding follows the shift, so the bias cannot absorb it
        add.input[:] = RAW_INPUT, graph.add_constant("stem/shift", shift / scale, np.float32)
    else:
        conv.input[0] = RAW_INPUT


def get_tensor_shapes(model: ModelProto) -> dict[str, list[int]]:
    """Return the shape of each tensor of the raw graph `model`, by name."""
    values = *model.graph.input, *model.graph.value_info, *model.graph.output
    return {v.name: [size.dim_value for size in v.type.tensor_type.shape.dim] for v in values}
