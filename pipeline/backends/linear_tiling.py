"""Rewriting a graph's linear layers in the form that IREE compiles best for a single frame.

IREE's own matrix-vector product has one accumulator, so each multiply-add waits for the previous
one. As a product and a sum over tiles of the weights it has several, and is fused with the bias
and the activation. It can also read weights in half precision, which halves the memory traffic.
"""

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from vlip.models.deployment.onnx_graph import append_nodes, remove_unused_initializers

TILE_SIZE = 16  # outputs; two AVX2 registers
MIN_WEIGHT_COUNT = 1024

TILED_LAYER = """
    {prefix}tiles = Cast<to = 1>({prefix}weight)
    {prefix}column = Reshape("{input}", {prefix}column_shape)
    {prefix}products = Mul({prefix}column, {prefix}tiles)
    {prefix}sums = ReduceSum<keepdims = 0>({prefix}products, {prefix}sum_axes)
    {prefix}biased = Add({prefix}sums, {prefix}bias)
    {prefix}row = Reshape({prefix}biased, {prefix}row_shape)
    "{output}" = Slice({prefix}row, {prefix}starts, {prefix}ends, {prefix}slice_axes)
"""


def tile_linear_layers(proto: ModelProto) -> ModelProto:
    """Return a graph that computes the same values as `proto`, with tiled linear layers."""
    initializers = {
        tensor.name: tensor
        for tensor in proto.graph.initializer
        if tensor.data_location == TensorProto.DEFAULT
    }
    tiled = ModelProto()
    tiled.CopyFrom(proto)
    del tiled.graph.node[:]
    for index, node in enumerate(proto.graph.node):
        if not _is_large_linear_layer(node, initializers):
            tiled.graph.node.append(node)
            continue
        weight, bias = (numpy_helper.to_array(initializers[name]) for name in node.input[1:])
        prefix = f"tiled_{index}_"
        source = TILED_LAYER.format(prefix=prefix, input=node.input[0], output=node.output[0])
        constants = _build_constants(weight, bias)
        append_nodes(tiled, source, {prefix + name: value for name, value in constants.items()})
    remove_unused_initializers(tiled)
    return tiled


def _is_large_linear_layer(node: NodeProto, initializers: dict[str, TensorProto]) -> bool:
    """Return whether `node` is the `Gemm` that torch exports for an `nn.Linear` with a bias."""
    if (
        node.op_type != "Gemm"
        or len(node.input) < 3
        or not initializers.keys() >= {*node.input[1:]}
    ):
        return False
    attributes = {"transA": 0, "transB": 0, "alpha": 1, "beta": 1}
    attributes |= {item.name: helper.get_attribute_value(item) for item in node.attribute}
    output_count, input_count = initializers[node.input[1]].dims
    return (
        attributes == {"transA": 0, "transB": 1, "alpha": 1, "beta": 1}
        and initializers[node.input[2]].dims == [output_count]
        and output_count * input_count >= MIN_WEIGHT_COUNT
    )


def _build_constants(weight: np.ndarray, bias: np.ndarray) -> dict[str, np.ndarray]:
    """Return the constants of `TILED_LAYER`, for `weight` (outputs, inputs) and `bias` (outputs,).

    The tiles have half precision if that represents every weight exactly.
    """
    output_count, input_count = weight.shape
    padding = (0, -output_count % TILE_SIZE)
    with np.errstate(over="ignore"):
        half_precision_weight = weight.astype(np.float16)
    if np.array_equal(half_precision_weight, weight):
        weight = half_precision_weight
    tiles = np.pad(weight, (padding, (0, 0))).reshape(-1, TILE_SIZE, input_count).mT
    shapes = {
        "column_shape": [-1, 1, input_count, 1],
        "sum_axes": [2],
        "row_shape": [-1, len(tiles) * TILE_SIZE],
        "starts": [0],
        "ends": [output_count],
        "slice_axes": [1],
    }
    constants = {name: np.array(value, np.int64) for name, value in shapes.items()}
    return constants | {"weight": tiles, "bias": np.pad(bias, padding).reshape(-1, TILE_SIZE)}
