"""A few rows stream their weights, and any number leave low-precision weights as they are stored."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_allclose

from tensmith.base.dtypes import float32, int32
from tensmith.ir.graph.node import constant
from tensmith.ops.elementwise import add, cast, mul
from tensmith.ops.linear import linear, quantized_linear
from tensmith.ops.products import matmul
from tests.backends.cpu.kernels.quantised.test_linear import quantised
from tests.backends.cuda.kernels.compiled import Compiled, gpu_target, rounded
from tests.compiler.harness import normal, program_of, tensor


@pytest.mark.parametrize(
    ("m", "k", "n", "fast"), [(1, 1, 1, False), (1, 1031, 37, True), (3, 515, 129, False)]
)
def test_a_few_rows(m, k, n, fast):
    x, w, bias = tensor("x", m, k), rounded(normal(k, n)), normal(n)
    compiled = Compiled([x], add(matmul(x, constant(w)), constant(bias)), fast=fast)
    assert "team" in compiled.check(lambda a: a @ w + bias, [normal(m, k)]).options


@pytest.mark.parametrize(("team", "columns"), [(8, 4), (16, 2), (32, 1)])
def test_each_option_reads_whole_sectors_with_no_bank_conflicts(team, columns):
    (codes, scales, _), w = quantised(67, 2048, 4, 32)
    x, case = tensor("x", 4, 2048), [normal(4, 2048)]
    compiled = Compiled([x], quantized_linear(x, codes, scales, None, 4, False), team=team, columns=columns)
    (launch,) = compiled.check(lambda a: a @ w.T, case).launches(*case)
    assert launch.bank_conflicts == 0 and launch.used_bytes >= 0.9 * launch.fetched_bytes


@pytest.mark.parametrize("rows", [1, 21])
@pytest.mark.parametrize(
    ("bits", "block", "zeros"), [(2, 64, None), (4, 24, np.float32), (8, 32, np.uint8), (4, 3, None)]
)
def test_quantised_weights(rows, bits, block, zeros):
    operands, w = quantised(35, 6 * block, bits, block, zeros)
    x = tensor("x", rows, 6 * block)
    y = quantized_linear(x, *operands, bits, False)
    assert len(Compiled([x], y).check(lambda a: a @ w.T, [normal(rows, 6 * block)]).ptx) == 1


def test_quantised_weights_are_decoded_for_tensor_cores():
    (operands, w), x = quantised(35, 192, 4, 32), tensor("x", "m", 192)
    compiled = Compiled([x], quantized_linear(x, *operands, 4, False), fast=True)
    compiled.check(
        lambda a: a @ rounded(w.astype(np.float32)).T, *([rounded(normal(m, 192))] for m in (0, 5, 37))
    )
    assert "mma.sync" in compiled.ptx[0]


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize(("rows", "depth", "fast"), [(2, 264, False), (19, 47, False), (19, 72, True)])
def test_16_bit_weights(dtype, rows, depth, fast):
    x, w = tensor("x", rows, depth), rounded(normal(37, depth)).astype(dtype)
    case = [rounded(normal(rows, depth))]
    Compiled([x], linear(x, constant(w)), fast=fast).check(lambda a: a @ w.astype(float).T, case)


def test_a_dequantised_weight_stays_in_bytes():
    codes, scales = np.rint(normal(2048, 40) * 20).astype(np.int8), normal(40)
    x, levels = tensor("x", 1, 2048), cast(cast(constant(codes), dtype=int32), dtype=float32)
    y = matmul(x, mul(levels, constant(scales)))
    Compiled([x], y).check(lambda a: a @ (codes * scales), [normal(1, 2048)])
    (call,) = program_of([x], y, target=gpu_target()).calls
    assert sum(each.data().nbytes for each in call.buffers if each.role == "weight") < 1.1 * codes.nbytes


def test_one_kernel_streams_for_a_few_rows_and_uses_tiles_for_more():
    x, w = tensor("x", "batch", "length", 256), rounded(normal(256, 48))
    compiled = Compiled([x], matmul(x, constant(w)), fast=True)
    cases = [[rounded(normal(batch, length, 256))] for batch, length in ((1, 1), (2, 2), (5, 1))]
    compiled.check(lambda a: a @ w, *cases)
    launches = [launch for case in cases for launch in compiled.launches(*case)]
    assert [any(site.mmas for site in launch.sites) for launch in launches] == [False, False, True]


def test_a_deep_weight_stays_accurate():
    x, w = tensor("x", 1, 2**18), constant(np.ones((3, 2**18), np.float16))
    (y,) = Compiled([x], linear(x, w)).run([np.full((1, 2**18), 0.7, np.float32)])
    assert_allclose(y, 0.7 * 2**18, rtol=1e-5)
