"""Editing a model's ONNX graph: parsing it, fixing its shapes, extending it and splitting it."""

from collections.abc import Collection, Iterable, Mapping

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper, parser

Buffers = Mapping[str, np.ndarray]


def parse_graph(data: bytes) -> ModelProto:
    """Parse the bytes of `graph.onnx`. External data are never loaded."""
    try:
        return onnx.load_from_string(data)
    except DecodeError as error:
        raise ValueError(f"the model's graph cannot be run ({error}); fit it again") from error


def append_nodes(proto: ModelProto, source: str, constants: Buffers) -> None:
    """Append nodes that `source` gives in ONNX's text syntax, and the constants that they read."""
    proto.graph.node.extend(parser.parse_graph(f"appended () => () {{ {source} }}").node)
    for name, value in constants.items():
        proto.graph.initializer.append(numpy_helper.from_array(value, name))


def fix_input_shapes(proto: ModelProto, inputs: Buffers) -> None:
    """Replace each node that reads the shape of one of `inputs` with a constant.

    A subgraph then depends on an input only if it reads that input's values.
    """
    for node in proto.graph.node:
        if node.op_type == "Shape" and node.input[0] in inputs:
            attributes = {attribute.name: attribute.i for attribute in node.attribute}
            axes = slice(attributes.get("start"), attributes.get("end"))
            shape = inputs[node.input[0]].shape[axes]
            value = numpy_helper.from_array(np.array(shape, np.int64))
            node.CopyFrom(helper.make_node("Constant", [], node.output, value=value))


def extract_subgraph(proto: ModelProto, inputs: Buffers, outputs: Collection[str]) -> ModelProto:
    """Return the part of `proto` that computes `outputs`, with static shapes.

    Its inputs are those of `inputs` that it reads, with the shapes and types of those arrays.
    """
    nodes = _find_ancestors(proto, outputs, inputs)
    operands = _collect_operands(nodes)
    input_infos = build_value_infos({name: inputs[name] for name in inputs if name in operands})
    output_infos = [helper.make_empty_tensor_value_info(name) for name in outputs]
    initializers = [tensor for tensor in proto.graph.initializer if tensor.name in operands]
    return helper.make_model(
        helper.make_graph(nodes, "step", input_infos, output_infos, initializers),
        ir_version=proto.ir_version,
        opset_imports=proto.opset_import,
        functions=proto.functions,
    )


def remove_unused_initializers(proto: ModelProto) -> None:
    """Delete the initializers that no node reads."""
    operands = _collect_operands(proto.graph.node)
    for index in reversed(range(len(proto.graph.initializer))):
        if proto.graph.initializer[index].name not in operands:
            del proto.graph.initializer[index]


def build_value_infos(arrays: Buffers) -> list[ValueInfoProto]:
    """Return the name, type and shape of each array, as a graph declares them."""
    return [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )
        for name, array in arrays.items()
    ]


def find_shared_values(
    proto: ModelProto,
    inputs: Collection[str],
    first_outputs: Collection[str],
    second_outputs: Collection[str],
) -> list[str]:
    """Return the values computed for `first_outputs` that are also needed for `second_outputs`.

    Constants are left out, since each subgraph folds its own.
    """
    variables = set(inputs)
    for node in _find_ancestors(proto, first_outputs, inputs):
        if not variables.isdisjoint(node.input):
            variables.update(node.output)
    second_nodes = _find_ancestors(proto, second_outputs, variables)
    required_names = _collect_operands(second_nodes) | set(second_outputs)
    computed_names = variables - set(inputs)
    return sorted(required_names & computed_names)


def _collect_operands(nodes: Iterable[NodeProto]) -> set[str]:
    """Return the names of the values that `nodes` read."""
    operands: set[str] = set()
    for node in nodes:
        operands.update(node.input)
    return operands


def _find_ancestors(
    proto: ModelProto, outputs: Iterable[str], inputs: Collection[str]
) -> list[NodeProto]:
    """Return the nodes between `inputs` and `outputs`, in topological order."""
    required_names = {name for name in outputs if name not in inputs}
    nodes = []
    for node in reversed(proto.graph.node):
        if not required_names.isdisjoint(node.output):
            nodes.append(node)
            required_names.update(name for name in node.input if name and name not in inputs)
    return nodes[::-1]
