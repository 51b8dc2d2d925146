from dataclasses import replace

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tensmith.backends.cpu.passes import prepare_linear
from tensmith.ir.expr.dots import BYTE_PAIRS, INT16_PAIRS, MIXED_BYTES, SIGNED_BYTES
from tensmith.ir.graph.node import constant
from tensmith.ops import elementwise
from tensmith.ops.indexing import gather
from tensmith.ops.linear import linear, quantized_linear
from tensmith.ops.movement import transpose
from tensmith.ops.precision import widen
from tests.compiler.harness import (
    SHAPED_TARGETS,
    assert_close,
    check,
    normal,
    on_targets,
    program_of,
    run_program,
    tensor,
)
from tests.native import HOST_TARGETS

HOST = HOST_TARGETS[-1]
SMALL_CACHE = replace(HOST, l2_bytes=8192)
ROWS = (0, 1, 2, 5, 8, 9, 13, 211)


def quantised(columns, depth, bits, block, zeros=None, scale_type=np.float16):
    """The operands of a weight, and the numbers that they stand for."""
    random = np.random.default_rng([columns, depth, bits])
    codes = random.integers(2**bits, size=(columns, depth))
    codes[0], codes[-1] = 2**bits - 1, 0
    scales = random.uniform(-1, 1, (columns, depth // block)).astype(scale_type)
    points = zeros and random.uniform(0, 2**bits - 1, scales.shape).astype(zeros)
    centred = codes - (np.repeat(points, block, 1).astype(float) if zeros else 2 ** (bits - 1))
    packed = (codes.reshape(columns, -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)
    operands = constant(packed), constant(scales), constant(points) if zeros else None
    return operands, centred * np.repeat(scales.astype(float), block, 1)


def rounded(x, block, top):
    blocks = x.reshape(*x.shape[:-1], x.shape[-1] // block, block)
    peak = np.maximum(np.abs(blocks).max(-1, keepdims=True), np.float32(1e-30))
    return (np.rint(blocks * (np.float32(top) / peak)) * (peak / top).astype(float)).reshape(x.shape)


@on_targets
@pytest.mark.parametrize("dtype", [np.float32, np.float16, bfloat16])
def test_16_bit_floats_are_multiplied_as_they_are_stored(target, dtype):
    x, w, bias = tensor("x", "m", 46), normal(37, 46, dtype=dtype), normal(37)
    y = elementwise.add(linear(x, constant(w)), constant(bias))
    cases = [[normal(rows, 46)] for rows in ROWS]
    assert check([x], y, lambda x: x @ w.astype(float).T + bias, cases, target) == ["linear_add"]


@pytest.mark.parametrize("target", [SMALL_CACHE, *SHAPED_TARGETS], ids=lambda target: target.name)
@pytest.mark.parametrize(
    ("bits", "block", "zeros"), [(4, 32, None), (8, 16, np.uint8), (2, 64, np.float32), (4, 2, None)]
)
def test_codes_are_decoded_exactly(target, bits, block, zeros):
    x, (operands, w) = tensor("x", "m", 192), quantised(19, 192, bits, block, zeros)
    y = quantized_linear(x, *operands, bits, rounds=False)
    check([x], y, lambda x: x @ w.T, [[normal(rows, 192)] for rows in ROWS], target)


@pytest.mark.parametrize(
    ("dot", "bits", "block", "zeros", "target"),
    [
        (BYTE_PAIRS, 4, 32, None, SMALL_CACHE),
        (BYTE_PAIRS, 2, 16, np.uint8, HOST),
        (BYTE_PAIRS, 4, 64, np.float32, SHAPED_TARGETS[1]),
        (INT16_PAIRS, 8, 32, None, SMALL_CACHE),
        (INT16_PAIRS, 4, 16, np.uint8, HOST_TARGETS[0]),
        (MIXED_BYTES, 8, 32, None, SHAPED_TARGETS[0]),
        (MIXED_BYTES, 4, 32, np.uint8, HOST),
        (SIGNED_BYTES, 8, 32, None, HOST),
        (SIGNED_BYTES, 8, 64, np.uint8, HOST),
        (SIGNED_BYTES, 4, 32, None, HOST),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_integer_sums_are_exact_on_the_rounded_rows(monkeypatch, dot, bits, block, zeros, target):
    monkeypatch.setattr(prepare_linear, "integer_dot", lambda *_: dot)  # spelled out, if the CPU lacks it
    x, (operands, w) = tensor("x", "m", 192), quantised(19, 192, bits, block, zeros)
    y = quantized_linear(x, *operands, bits, rounds=True)
    extremes = np.float32([[1], [-1], [0], [1e-38]]).repeat(192, 1)
    cases = [[extremes], [extremes[:1]], *([normal(rows, 192)] for rows in ROWS)]
    top = 127 if dot.length == 4 else 32767
    names = check([x], y, lambda x: rounded(x, min(block, 32), top) @ w.T, cases, target)
    assert names == ["round_blocks", "linear"]


@pytest.mark.parametrize("bits", [4, 8])
def test_a_row_that_is_not_finite_spoils_only_its_own_results(bits):
    x, (operands, w) = tensor("x", 3, 64), quantised(5, 64, bits, 32)
    rows = normal(3, 64)
    rows[0, 40], rows[1, 3] = np.nan, np.inf
    program = program_of([x], quantized_linear(x, *operands, bits, rounds=True))
    ((y,),) = run_program(program, [[rows]], HOST)
    assert not np.isfinite(y[:2]).any()
    assert_close(y[2], rows[2] @ w.T, 0.02)


@pytest.mark.parametrize("rows", [2, 3, 7])
def test_a_fixed_few_rows_are_streamed_together(rows):
    x, half, (operands, w) = tensor("x", rows, 64), normal(19, 64, dtype=np.float16), quantised(19, 64, 4, 32)
    y = elementwise.add(linear(x, constant(half)), quantized_linear(x, *operands, 4, rounds=False))
    check([x], y, lambda x: x @ (half + w).T, [[normal(rows, 64)]], HOST)


def test_rows_may_be_a_vector_or_a_view():
    w = normal(9, 10, dtype=bfloat16)
    for shape, order in (((10,), (0,)), ((3, 4, 10), (1, 0, 2)), ((10, 7), (1, 0))):
        x = tensor("x", *shape)
        y = linear(transpose(x, order=order), constant(w))
        check([x], y, lambda x, order=order: x.transpose(order) @ w.astype(float).T, [[normal(*shape)]], HOST)


def test_a_weight_that_is_an_input_or_of_an_odd_length_is_multiplied_too():
    x, w, odd = tensor("x", 4, 7), tensor("w", 5, 7, dtype="float16"), normal(5, 7, dtype=bfloat16)
    cases = [[normal(4, 7), normal(5, 7, dtype=np.float16)]]
    check([x, w], linear(x, w), lambda x, w: x @ w.astype(float).T, cases, HOST)
    check([x], linear(x, constant(odd)), lambda x: x @ odd.astype(float).T, [[normal(4, 7)]], HOST)


@pytest.mark.parametrize("dtype", [np.float32, bfloat16])
def test_a_table_that_is_also_a_weight_is_stored_once(dtype):
    ids, w = tensor("ids", "n", dtype="int64"), normal(101, 48, dtype=dtype)
    table = constant(w)
    y, wide = linear(widen(gather(table, ids, axis=0)), table), w.astype(float)
    check([ids], y, lambda ids: wide[ids] @ wide.T, [[np.int64([100, 0, 17, -2])]], HOST)
    calls = program_of([ids], y).calls
    assert len({buffer for call in calls for buffer in call.buffers if buffer.role == "weight"}) == 1
