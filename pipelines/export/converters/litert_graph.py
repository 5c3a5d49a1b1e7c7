"""Translation of the raw graph to LiteRT's operators, which are channels-last.

LiteRT's converters pin versions of torch, NumPy and ONNX Runtime that conflict with lpsearch's.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto

from ..graph_editor import GraphEditor, get_attribute
from .conversion import ConversionError
from .raw_graph import get_tensor_shapes

schema: Any = schema_py_generated

SCHEMA_VERSION = 3
# By rank, where each ONNX axis goes. The channel shuffle's (1, C, 2, H, W) is (1, H * W, C, 2).
AXES = {4: {0: 0, 1: 3, 2: 1, 3: 2}, 5: {1: 2, 2: 3}}
SAME, VALID = schema.Padding.SAME, schema.Padding.VALID


def translate_graph(model: ModelProto) -> bytes:
    """Return the raw graph `model` as an fp32 FlatBuffer.

    Raises:
        ConversionError: It has an operator that no built-in block uses.
    """
    translator = _Translator(model)
    for node in translator.graph.nodes:
        if translator.has_tensor(node.output[0]):  # fused into the node before it
            continue
        try:
            TRANSLATIONS[node.op_type](translator, node)
        except KeyError:
            problem = f"its {node.op_type} operator"
            raise ConversionError(f"lpsearch cannot convert {problem} for LiteRT.") from None
    return translator.serialize_model(model.graph.input[0].name)


def _convert_shape(shape: Sequence[int]) -> list[int]:
    batch, *channels, height, width = shape
    return {1: [batch, height, width], 2: [batch, height * width]}[len(channels)] + channels


def _require(condition: object) -> None:
    if not condition:
        raise KeyError


class _Translator:
    """Collects tensors and operators. An unsupported case raises `KeyError`."""

    def __init__(self, model: ModelProto) -> None:
        self.graph, self._shapes = GraphEditor(model), get_tensor_shapes(model)
        self._consumers = self.graph.find_consumers()
        self._indices: dict[str, int] = {}
        self._tensors, self._operators, self._buffers = [], [], [schema.BufferT()]
        self._codes: dict[int, int] = {}

    def has_tensor(self, name: str) -> bool:
        return name in self._indices

    def serialize_model(self, input_name: str) -> bytes:
        inputs, outputs = self._get_tensors([input_name]), self._get_tensors(self.graph.outputs)
        subgraph = schema.SubGraphT(self._tensors, inputs, outputs, self._operators)
        codes = [schema.OperatorCodeT(min(code, 127), builtinCode=code) for code in self._codes]
        model = schema.ModelT(SCHEMA_VERSION, codes, [subgraph], "lpsearch", self._buffers)
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def _add_tensor(self, shape: Sequence[int], name: str = "", data: NDArray | None = None) -> int:
        tensor = schema.TensorT(list(shape), name=name or f"tensor{len(self._tensors)}")
        if data is not None:
            tensor.type = getattr(schema.TensorType, data.dtype.name.upper())
            tensor.buffer = len(self._buffers)
            self._buffers.append(schema.BufferT(np.frombuffer(data.tobytes(), np.uint8)))
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def _add_constant(self, value: Any, dtype: type = np.int32) -> int:
        return self._add_tensor(np.shape(value), data=np.asarray(value, dtype))

    def _get_tensors(self, names: Sequence[str]) -> list[int]:
        for name in (name for name in names if name not in self._indices):
            if (value := self.graph.constants.get(name)) is not None:
                value = value.reshape((1,) * (4 - value.ndim) + value.shape).transpose(0, 2, 3, 1)
                self._indices[name] = self._add_constant(value, np.float32)
            else:
                self._indices[name] = self._add_tensor(_convert_shape(self._shapes[name]), name)
        return [self._indices[name] for name in names]

    def _get_axis(self, node: NodeProto, axis: int) -> int:
        rank = len(self._shapes[node.input[0]])
        return AXES[rank][axis % rank]

    def _add_operator(
        self, name: str, inputs: list[int], outputs: list[int], options: str = "", **fields: Any
    ) -> None:
        code = self._codes.setdefault(getattr(schema.BuiltinOperator, name), len(self._codes))
        operator = schema.OperatorT(code, inputs, outputs)
        if options:
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
        self._operators.append(operator)

    def _translate_node(
        self, node: NodeProto, name: str, *constants: Any, options: str = "", **fields: Any
    ) -> None:
        """Add the operator `name` on the first input of `node` and the integer `constants`."""
        inputs = [*self._get_tensors(node.input[:1]), *map(self._add_constant, constants)]
        self._add_operator(name, inputs, self._get_tensors(node.output), options, **fields)

    def _fuse_activation(self, node: NodeProto) -> tuple[list[int], dict[str, int]]:
        """Return the outputs and the option of `node`, with the activation that follows it."""
        last = self.graph.find_fused_activation(node)
        name = "NONE" if last is node else self._get_activation_name(last)
        option = {"fusedActivationFunction": getattr(schema.ActivationFunctionType, name)}
        return self._get_tensors(last.output), option

    def _get_activation_name(self, node: NodeProto) -> str:
        bounds = tuple(float(self.graph.constants[name]) for name in node.input[1:])
        return {("Relu", ()): "RELU", ("Clip", (0, 6)): "RELU6"}[node.op_type, bounds]

    def _pad_input(self, node: NodeProto, spans: Sequence[int], value: float) -> tuple[int, dict]:
        """Return the input of a convolution or pool, padded unless a padding mode is equivalent."""
        (source,), strides = self._get_tensors(node.input[:1]), get_attribute(node, "strides")
        pads = np.reshape(get_attribute(node, "pads", [0] * 4), (2, 2)).T.tolist()
        sizes = self._shapes[node.input[0]][2:]
        totals = [
            max((math.ceil(size / stride) - 1) * stride + span - size, 0)
            for size, stride, span in zip(sizes, strides, spans, strict=True)
        ]
        is_same = pads == [[total // 2, total - total // 2] for total in totals]
        options = {
            "padding": SAME if is_same else VALID,
            "strideH": strides[0],
            "strideW": strides[1],
        }
        if is_same or not np.any(pads):
            return source, options
        widths = [[0, 0], *pads, [0, 0]]
        padded = self._add_tensor(np.add(self._tensors[source].shape, np.sum(widths, 1)).tolist())
        inputs = [source, self._add_constant(widths)]
        inputs += [self._add_constant(value, np.float32)] if value else []
        self._add_operator("PADV2" if value else "PAD", inputs, [padded])
        return padded, options

    def translate_conv(self, node: NodeProto) -> None:
        weights, bias = self.graph.get_conv_parameters(node)
        dilation_y, dilation_x = dilations = get_attribute(node, "dilations")
        spans = [(size - 1) * d + 1 for size, d in zip(weights.shape[2:], dilations, strict=True)]
        source, options = self._pad_input(node, spans, 0)
        outputs, activation = self._fuse_activation(node)
        options |= activation | {"dilationHFactor": dilation_y, "dilationWFactor": dilation_x}
        names, order = ("CONV_2D", "Conv2D"), (0, 2, 3, 1)
        if (group_count := get_attribute(node, "group")) > 1 and weights.shape[1] == 1:
            names, order = ("DEPTHWISE_CONV_2D", "DepthwiseConv2D"), (1, 2, 3, 0)
            options["depthMultiplier"] = len(weights) // group_count
        constants = [self._add_constant(x, np.float32) for x in (weights.transpose(order), bias)]
        self._add_operator(names[0], [source, *constants], outputs, names[1], **options)

    def translate_max_pool(self, node: NodeProto) -> None:
        _require(not get_attribute(node, "ceil_mode", 0))
        height, width = kernel = get_attribute(node, "kernel_shape")
        # Padding never wins. After an activation, that takes no value that would widen INT8 ranges.
        producers = [x.op_type for x in self.graph.nodes if node.input[0] in x.output]
        source, options = self._pad_input(node, kernel, 0 if producers == ["Relu"] else -math.inf)
        options |= {"filterHeight": height, "filterWidth": width}
        self._add_operator(
            "MAX_POOL_2D", [source], self._get_tensors(node.output), "Pool2D", **options
        )

    def translate_arithmetic(self, node: NodeProto) -> None:
        inputs, (outputs, option) = self._get_tensors(node.input), self._fuse_activation(node)
        self._add_operator(node.op_type.upper(), inputs, outputs, node.op_type, **option)

    def translate_activation(self, node: NodeProto) -> None:
        names = {"Sigmoid": "LOGISTIC", "HardSwish": "HARD_SWISH"}
        self._translate_node(node, names.get(node.op_type) or self._get_activation_name(node))

    def translate_hard_sigmoid(self, node: NodeProto) -> None:
        _require(
            np.allclose([get_attribute(node, k, 0.5) for k in ("alpha", "beta")], (1 / 6, 0.5))
        )
        (source,), (consumer, *others) = (
            self._get_tensors(node.input),
            self._consumers[node.output[0]],
        )
        if consumer.op_type == "Mul" and node.input[0] in consumer.input and not others:
            self._add_operator("HARD_SWISH", [source], self._get_tensors(consumer.output))
            return
        clipped = self._add_tensor(self._tensors[source].shape)
        three, sixth = (self._add_constant([value], np.float32) for value in (3, 1 / 6))
        relu6 = schema.ActivationFunctionType.RELU6
        self._add_operator("ADD", [source, three], [clipped], "Add", fusedActivationFunction=relu6)
        self._add_operator("MUL", [clipped, sixth], self._get_tensors(node.output), "Mul")

    def translate_reduction(self, node: NodeProto) -> None:
        _require(get_attribute(node, "keepdims", 1))
        axes = [self._get_axis(node, axis) for axis in get_attribute(node, "axes", [2, 3])]
        name = "REDUCE_MAX" if node.op_type == "ReduceMax" else "MEAN"
        self._translate_node(node, name, axes, options="Reducer", keepDims=True)

    def translate_concat(self, node: NodeProto) -> None:
        tensors = self._get_tensors(node.input), self._get_tensors(node.output)
        axis = self._get_axis(node, get_attribute(node, "axis"))
        self._add_operator("CONCATENATION", *tensors, "Concatenation", axis=axis)

    def translate_reshape(self, node: NodeProto) -> None:
        shape = self._shapes[node.output[0]]
        _require(shape[-2:] == self._shapes[node.input[0]][-2:])  # only the channels are regrouped
        self._translate_node(node, "RESHAPE", _convert_shape(shape))

    def translate_resize(self, node: NodeProto) -> None:
        _require(get_attribute(node, "mode") == b"nearest")
        _require(get_attribute(node, "coordinate_transformation_mode") == b"asymmetric")
        size = self._shapes[node.output[0]][2:]
        self._translate_node(node, "RESIZE_NEAREST_NEIGHBOR", size, options="ResizeNearestNeighbor")

    def translate_slice(self, node: NodeProto) -> None:
        starts, _, axes, steps = (self.graph.constants[name].tolist() for name in node.input[1:])
        _require(min(starts) >= 0 and set(steps) == {1})
        self._add_slice(node, node.output[0], dict(zip(axes, starts, strict=True)))

    def translate_split(self, node: NodeProto) -> None:
        axis, start = get_attribute(node, "axis", 0), 0
        for name in node.output:
            self._add_slice(node, name, {axis: start})
            start += self._shapes[name][axis]

    def _add_slice(self, node: NodeProto, output: str, starts: dict[int, int]) -> None:
        by_axis = {self._get_axis(node, axis): start for axis, start in starts.items()}
        bounds = [by_axis.get(axis, 0) for axis in range(4)], _convert_shape(self._shapes[output])
        inputs = [*self._get_tensors(node.input[:1]), *map(self._add_constant, bounds)]
        self._add_operator("SLICE", inputs, self._get_tensors([output]))


TRANSLATIONS: dict[str, Callable[[_Translator, NodeProto], None]] = {
    "Conv": _Translator.translate_conv,
    "MaxPool": _Translator.translate_max_pool,
    "HardSigmoid": _Translator.translate_hard_sigmoid,
    "Concat": _Translator.translate_concat,
    "Resize": _Translator.translate_resize,
    "Slice": _Translator.translate_slice,
    "Split": _Translator.translate_split,
    **dict.fromkeys(["Add", "Mul"], _Translator.translate_arithmetic),
    **dict.fromkeys(["Relu", "Clip", "Sigmoid", "HardSwish"], _Translator.translate_activation),
    **dict.fromkeys(
        ["GlobalAveragePool", "ReduceMean", "ReduceMax"], _Translator.translate_reduction
    ),
    **dict.fromkeys(["Reshape", "Unsqueeze"], _Translator.translate_reshape),
}
