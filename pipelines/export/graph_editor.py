"""A mutable representation of an ONNX graph."""

import copy
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from onnx import ModelProto, NodeProto, helper, numpy_helper


class GraphEditor:
    """Holds an editable copy of the graph of `model`.

    Attributes:
        nodes: In topological order.
        outputs: The names of the graph's outputs.
        constants: The initializers, by name.
    """

    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self.nodes: list[NodeProto] = [copy.deepcopy(node) for node in model.graph.node]
        self.outputs = [output.name for output in model.graph.output]
        self.constants: dict[str, NDArray[Any]] = {
            tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer
        }

    def add_constant(self, name: str, value: ArrayLike, dtype: type) -> str:
        """Add an initializer, and return `name`."""
        self.constants[name] = np.asarray(value, dtype)
        return name

    def add_node(self, op_type: str, inputs: list[str], output: str, **attributes: Any) -> str:
        """Append a node, and return `output`, the name of its only output."""
        self.nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def find_consumers(self) -> defaultdict[str, list[NodeProto]]:
        """Map each tensor name to the nodes that take it as an input."""
        consumers = defaultdict(list)
        for node in self.nodes:
            for name in node.input:
                consumers[name].append(node)
        return consumers

    def get_conv_parameters(self, conv: NodeProto) -> tuple[NDArray, NDArray]:
        """Return the weights and the bias of `conv`. A missing bias is all zeros."""
        weights, *bias = (self.constants[name] for name in conv.input[1:])
        return weights, bias[0] if bias else np.zeros(len(weights), np.float32)

    def find_fused_activation(self, node: NodeProto) -> NodeProto:
        """Return the Relu or Clip that is the only consumer of `node`, or else `node` itself."""
        consumers = [other for other in self.nodes if node.output[0] in other.input]
        return consumers[0] if [c.op_type for c in consumers] in (["Relu"], ["Clip"]) else node

    def build_model(self, output_names: list[str] | None = None) -> ModelProto:
        """Build a model without dead nodes. `output_names` replaces the original outputs."""
        outputs = self._model.graph.output
        if output_names:
            outputs = [helper.make_empty_tensor_value_info(name) for name in output_names]
        live_names, nodes = {output.name for output in outputs}, []
        for node in reversed(self.nodes):
            if not live_names.isdisjoint(node.output):
                live_names.update(node.input)
                nodes.append(node)
        constant_names = (name for name in self.constants if name in live_names)
        constants = [numpy_helper.from_array(self.constants[name], name) for name in constant_names]
        inputs = self._model.graph.input
        graph = helper.make_graph(nodes[::-1], "detector", inputs, outputs, constants)
        opsets = [opset for opset in self._model.opset_import if not opset.domain]
        return helper.make_model(graph, opset_imports=opsets, ir_version=self._model.ir_version)


def get_attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    """Return the value of the attribute `name` of `node`, or `default` if it is absent."""
    return next((helper.get_attribute_value(a) for a in node.attribute if a.name == name), default)
