import numpy as np
import onnxruntime
import pytest

import tensmith
from tensmith.base.dtypes import TENSOR_DTYPES, float32, uint8
from tensmith.base.host import host_target
from tensmith.compiler.passes.fold_constants import fold_constants
from tensmith.compiler.passes.fold_requantisation import fold_requantisation
from tensmith.ir.graph.graph import trace
from tensmith.ir.graph.node import constant
from tensmith.ops.elementwise import add, cast, div, maximum, minimum
from tensmith.ops.quantization import dequantize, saturate
from tensmith.ops.windows import pool
from tests.backends.cpu.kernels.conv.test_conv import under_each_tap, windows_for
from tests.compiler.harness import TARGETS, check, program_of, run_program, tensor
from tests.cross.models import requantised


def number(value):
    return constant(value, float32)


def quantised(x, scale, zero, dtype=uint8):
    return saturate(div(x, number(scale)), constant(zero, dtype), dtype)


def divides(inputs, y):
    return any(node.op is div for node in fold_requantisation(fold_constants(trace(inputs, {"y": y}))).nodes)


@pytest.mark.parametrize("target", [TARGETS[0], host_target()], ids=["base", "host"])
@pytest.mark.parametrize(("name", "zero"), [("uint8", 7), ("int8", -3)])
def test_a_clipped_sum_of_every_two_bytes_is_right_except_near_ties(target, name, zero):
    dtype = TENSOR_DTYPES[name]
    inputs = a, b = tensor("a", 256, 1, dtype=name), tensor("b", 256, dtype=name)
    total = add(dequantize(a, number(0.11), constant(40, dtype)), dequantize(b, number(-0.037), None))
    y = quantised(minimum(maximum(total, number(-0.3)), number(6)), 0.09, zero, dtype)
    assert not divides(inputs, y)
    values = np.arange(256).astype(name)
    ((actual,),) = run_program(program_of(inputs, y, target=target), [[values[:, None], values]], target)
    steps = ((values[:, None] - 40.0) * 0.11 - values * 0.037).clip(-0.3, 6) / 0.09
    assert np.abs(actual - (steps + zero).clip(*dtype.limits)).max() < 0.5001


@pytest.mark.parametrize("scale", [0.25, 2.0**40])
def test_exact_ties_go_to_even_before_the_zero_point_and_huge_levels_saturate(scale):
    x = tensor("x", 403, dtype="int32")
    y = quantised(dequantize(x, number(scale), None), 0.5, 101)
    values = np.array([*range(-200, 201), -(2**31), 2**31 - 1], np.int32)
    check([x], y, lambda a: (np.rint(a * scale * 2) + 101).clip(0, 255), [[values]], host_target(), 0)
    assert not divides([x], y)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_quantising_what_was_never_dequantised_keeps_its_division(dtype):
    x = tensor("x", 9, dtype=dtype)
    assert divides([x], quantised(cast(x, dtype=float32), 6, 0))


@pytest.mark.parametrize(("scale", "on_bytes"), [(0.25, True), (0.5, False), (-0.25, False)])
def test_a_max_pool_that_keeps_its_quantisation_runs_on_bytes(scale, on_bytes):
    x, geometry = tensor("x", 1, 9, 9, 20, dtype="uint8"), ((3, 3), 2, 1, (1, 1))
    real = dequantize(x, number(scale), constant(90, uint8))
    y = quantised(pool(real, combiner="max", windows=windows_for(x.shape, *geometry)), 0.25, 90)

    def oracle(a):
        largest = np.max([seen for _, seen in under_each_tap((a - 90.0) * scale, *geometry, -np.inf)], axis=0)
        return (np.rint(largest / 0.25) + 90).clip(0, 255)

    values = np.random.default_rng(0).integers(0, 256, x.shape, np.uint8)
    assert (check([x], y, oracle, [[values]], host_target(), 0) == ["pool"]) == on_bytes


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_residual_block_equals_its_literal_evaluation(dtype):
    source, feeds = requantised(dtype)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (expected,) = onnxruntime.InferenceSession(source.SerializeToString(), options).run(None, feeds)
    assert len(np.unique(expected)) > 40
    with tensmith.compile(source) as model:
        np.testing.assert_array_equal(model.run(feeds)[0], expected)
