import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from tensmith.compiler.passes.fold_constants import find_weights
from tensmith.ops.block_formats import FORMATS
from tests.frontend.onnx.models import assert_same, compiled, folded, imported
from tests.frontend.onnx.operators.oracle import check, model_of


def test_quantising_per_tensor_per_axis_and_dynamically():
    check(
        21,
        "float[N,3,M] x",
        """y1 = QuantizeLinear(x, s, z)  y2 = DequantizeLinear(y1, s, z)
        y3 = QuantizeLinear<axis=-2>(x, ss, zs)  y4 = DequantizeLinear(y3, ss, zs)
        y5, y6, y7 = DynamicQuantizeLinear(x)""",
        "float s = {0.01}, uint8 z = {121}, float[3] ss = {0.5, 0.01, 0.1}, int8[3] zs = {-3, 0, 100}",
    )


def test_integer_products_pad_with_the_zero_point():
    check(
        21,
        "uint8[N,M] a, int8[M,2] b, uint8[1,3,M,K] x, uint8[2,3,3,3] w",
        """y1 = MatMulInteger(a, b, z, zs)  y2 = QLinearMatMul(a, s, z, b, ss, zs, t, z)
        y3 = ConvInteger<pads=[1,1,1,1]>(x, w, z, z)
        y4 = QLinearConv<pads=[1,0,1,2]>(x, s, z, w, ss, us, t, z, bias)""",
        """float s = {0.13}, float t = {0.37}, uint8 z = {5}, float[2] ss = {0.5, 0.11}, int8[2] zs = {-3, 2},
        uint8[2] us = {4, 4}, int32[2] bias = {100, -7}""",
    )


def quantised_model(weights, scales, zeros, block):
    body = f"""y1 = DequantizeLinear<block_size={block}>(w, s, z)
        q = QuantizeLinear<block_size={block}>(x, s, z)  y2 = DequantizeLinear<block_size={block}>(q, s, z)"""
    model = model_of(25, f"float{list(weights.shape)} x", body)
    model.graph.initializer.extend(map(numpy_helper.from_array, (weights, scales, zeros), "wsz"))
    return model


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2"])
def test_quantised_weights_in_ragged_blocks(name):
    dtype, random = getattr(ml_dtypes, name), np.random.default_rng(0)
    low, high = ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max
    weights, zeros = (random.integers(low, high + 1, shape) for shape in ((3, 11), (3, 3)))
    scales, x = (random.uniform(*ends).astype(np.float32) for ends in ((0.5, 2, (3, 3)), (-20, 20, (3, 11))))
    scale, zero = (np.repeat(each, 4, 1)[:, :11].astype(np.float32) for each in (scales, zeros))
    levels = (weights.astype(np.float32), np.clip(np.rint(x / scale) + zero, low, high))
    model = quantised_model(weights.astype(dtype), scales, zeros.astype(dtype), 4)
    assert_same(compiled(model, {"x": x}), [(each - zero) * scale for each in levels])


def test_a_large_quantised_weight_is_unpacked_at_compile_time():
    weights, zeros = (np.zeros(shape, ml_dtypes.int4) for shape in ((2048, 2048), (2048, 64)))
    graph = imported(quantised_model(weights, np.ones((2048, 64), np.float32), zeros, 32))
    assert graph.outputs["y1"] in find_weights(graph)


@pytest.mark.parametrize("name", FORMATS)
def test_packed_blocks_decode_as_in_onnx(name):
    form = FORMATS[name]
    body = f'y = DequantizePacked<format="gguf:{name}", shape=[3,{form.elements}]>(x)'
    model = model_of(29, f"uint8[{3 * form.size}] x", body)
    feeds = {"x": np.random.default_rng(0).integers(256, size=3 * form.size, dtype=np.uint8)}
    assert_same(folded(model, feeds), ReferenceEvaluator(model).run(None, feeds), atol=0)
