"""Tiled linear layers give the values of a matrix product."""

import numpy as np
import onnx
import pytest

from vlip.models.deployment.graph_runner import create_session
from vlip.pipeline.backends.linear_tiling import tile_linear_layers


def build_layer(weight, bias, attributes="transB = 1"):
    proto = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 18]>
        layer (float[1, {weight.shape[1]}] x) => (float[1, {len(weight)}] y)
        {{ y = Gemm<{attributes}>(x, "layer.weight", "layer.bias") }}"""
    )
    for name, array in (("layer.weight", weight), ("layer.bias", bias)):
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return proto


@pytest.mark.parametrize("output_count", [16, 17, 47])
@pytest.mark.parametrize("weight_dtype", [np.float16, np.float32])
def test_tiles_keep_the_values_in_the_smallest_exact_type(output_count, weight_dtype):
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(output_count, 70)).astype(weight_dtype).astype(np.float32)
    bias = rng.normal(size=output_count).astype(np.float32)
    inputs = rng.normal(size=(1, 70)).astype(np.float32)
    tiled = tile_linear_layers(build_layer(weight, bias))
    [outputs] = create_session(tiled).run(None, {"x": inputs})
    np.testing.assert_allclose(outputs, inputs @ weight.T + bias, atol=2e-5)
    arrays = map(onnx.numpy_helper.to_array, tiled.graph.initializer)
    assert [array.dtype for array in arrays if array.size >= weight.size] == [weight_dtype]


@pytest.mark.parametrize("attributes", ["transB = 0", "transB = 1, alpha = 2.0"])
def test_other_products_are_unchanged(attributes):
    proto = build_layer(np.ones((40, 40), np.float32), np.ones(40, np.float32), attributes)
    assert tile_linear_layers(proto) == proto
