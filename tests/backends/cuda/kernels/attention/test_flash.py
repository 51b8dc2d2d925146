"""Right answers, for every form that the template claims."""

import numpy as np
import pytest

from tensmith.base.dtypes import float16, float32
from tensmith.base.errors import InputError
from tensmith.ir.expr.size import minimum
from tensmith.ir.graph.node import constant
from tensmith.ops.attention import attend, join_heads, split_heads
from tensmith.ops.elementwise import add, cast, div, exp, is_nan, mul, sub, where
from tensmith.ops.indexing import gather
from tensmith.ops.movement import concat, flip, sliced, transpose
from tensmith.ops.normalization import softmax
from tensmith.ops.products import matmul
from tensmith.ops.reduction import reduce, total
from tests.backends.cpu.kernels.attention.test_attention import (
    LOWEST,
    causal,
    expected,
    hiding,
    operands,
    padding,
    plain,
    symbolic,
    within,
)
from tests.backends.cuda.kernels.compiled import Compiled, rounded
from tests.compiler.harness import normal, tensor

each_precision = pytest.mark.parametrize("fast", [False, True], ids=["exact", "fast"])


def check(inputs, result, oracle, *cases, fast=False, tolerance=None, **options):
    """Operands are given as bfloat16 holds them, so that only the weights are rounded."""
    compiled = Compiled(inputs, result, fast=fast, **options)
    assert sum(".entry attention" in text for text in compiled.ptx) == 1
    cases = [[rounded(x) if fast and n < 3 else x for n, x in enumerate(case)] for case in cases]
    return compiled.check(oracle, *cases, tolerance=tolerance or (4e-3 if fast else 1e-5))


def fixed(*sizes, dtype="float32"):
    arrays = [x.astype(tensor("x", dtype=dtype).dtype.numpy) for x in operands(*sizes)]
    return [tensor(name, *x.shape, dtype=dtype) for name, x in zip("qkv", arrays)], arrays


def causally(window=None):
    return lambda q, k, v: expected(q, k, v, hiding(within(q.shape[2], k.shape[2], window)))


@each_precision
def test_grouped_heads_under_a_causal_mask(fast):
    inputs, arrays = fixed(1, 4, 2, 19, 131, 32)
    check(inputs, attend(*inputs, allowed=causal(*inputs[:2])).result, causally(), arrays, fast=fast)


@each_precision
def test_one_kernel_decodes_and_prefills_at_any_length(fast):
    inputs = symbolic(2, 1, 16)
    sizes = [(1, 0, 3), (1, 3, 0), (0, 2, 2), (1, 1, 1), (2, 1, 701), (1, 8, 63), (1, 9, 65), (67, 33, 64)]
    cases = [operands(batch, 2, 1, queries, keys, 16) for batch, queries, keys in sizes]
    result = attend(*inputs, allowed=causal(*inputs[:2], 300)).result
    check(inputs, result, causally(300), *cases, fast=fast)


@each_precision
def test_each_option(fast):
    inputs, arrays = fixed(1, 1, 1, 65, 129, 8)
    result = attend(*inputs, allowed=causal(*inputs[:2], 90)).result
    options = Compiled(inputs, result, fast=fast).options
    for number, tile in enumerate(options["tile"]):
        blocks = options["blocks_per_multiprocessor"][number % 3]
        check(inputs, result, causally(90), arrays, fast=fast, tile=tile, blocks_per_multiprocessor=blocks)


@each_precision
@pytest.mark.parametrize(("depth", "width"), [(1, 1), (19, 7), (80, 130), (257, 24), (512, 512)])
def test_any_head_size(depth, width, fast):
    shapes = (1, 1, 17, depth), (1, 1, 70, depth), (1, 1, 70, width)
    inputs = [tensor(name, *shape) for name, shape in zip("qkv", shapes)]
    check(inputs, attend(*inputs).result, expected, [normal(*x) for x in shapes], fast=fast, gpu="sm_86")


@pytest.mark.parametrize(("dtype", "width", "tolerance"), [("float16", 64, 1e-3), ("bfloat16", 10, 8e-3)])
def test_sixteen_bit_models_use_tensor_cores(dtype, width, tolerance):
    inputs, arrays = fixed(2, 2, 2, 33, 100, width, dtype=dtype)
    (ptx,) = check(inputs, attend(*inputs).result, expected, arrays, tolerance=tolerance).ptx
    assert "mma.sync" in ptx and "cp.async" in ptx


def test_weights_that_the_model_rounds():
    (q, k, v), arrays = fixed(1, 2, 2, 5, 40, 16, dtype="float16")
    scores = mul(cast(matmul(q, transpose(k, order=(0, 1, 3, 2))), dtype=float32), constant(0.25, float32))
    check([q, k, v], matmul(cast(softmax(scores, 3), dtype=float16), v), expected, arrays, tolerance=2e-3)


@each_precision
def test_a_cache_is_read_only_where_it_is_seen(fast):
    q, cache = tensor("q", 1, 6, "tokens", 32), tensor("cache", 2, 2, "capacity", 32, dtype="float16")
    before = tensor("before", "past", 0)
    seen = cast(sliced(cache, 2, 0, minimum(before.shape[0] + q.shape[2], cache.shape[2])), dtype=float32)
    k, v = (sliced(seen, 0, half, 1) for half in (0, 1))
    cases = []
    for tokens, past in (1, 0), (1, 255), (7, 130):
        values = rounded(normal(2, 2, past + tokens + 3, 32)).astype(np.float16)
        values[:, :, past + tokens :] = values[:, :, : max(past - 99, 0)] = np.nan
        cases.append([rounded(normal(1, 6, tokens, 32)), values, np.zeros((past, 0), np.float32)])

    def oracle(q, cache, before):
        return causally(100)(q, *np.nan_to_num(cache[:, None, :, : len(before) + q.shape[2]]))

    compiled = Compiled([q, cache, before], attend(q, k, v, allowed=causal(q, k, 100)).result, fast=fast)
    compiled.check(oracle, *cases, tolerance=4e-3 if fast else 1e-5)


@pytest.mark.parametrize("blocks", [0, 2])
def test_additive_masks_hide_only_what_they_outweigh(blocks):
    inputs = q, k, v, bias = [*symbolic(1, 1, 8), tensor("bias", "b", 1, 1, "n")]
    penalties = -np.inf, LOWEST, -3
    cases = [[*operands(4, 1, 1, 18, 200, 8), hiding(padding(4, 200), penalty)] for penalty in penalties]
    for loud in 1, 1e6, np.nan:  # a hidden key that makes itself heard
        arrays = operands(1, 1, 1, 18, 200, 8)
        arrays[1][:, :, 190] = loud
        cases.append([abs(arrays[0]), *arrays[1:], hiding(padding(1, 200), -10000)])

    def oracle(*arrays):
        return expected(arrays[0].astype(np.float32), *arrays[1:], np.nan)

    result = plain(q, k, v, lambda scores: add(scores, bias))
    compiled = check(inputs, result, oracle, *cases, blocks_per_multiprocessor=blocks, tile="16x32")
    if blocks == 0:
        quiet, loud = (
            sum(x.shared_requests for x in compiled.launches(*case)[-1].sites) for case in cases[3:5]
        )
        assert quiet < loud / 2


@pytest.mark.parametrize("form", ["zeros", "nan", "guarded"])
def test_a_query_with_no_keys_gives_zeros_or_nan_as_its_softmax_does(form):
    inputs = q, k, v, allowed = [*symbolic(1, 1, 8), tensor("allowed", "b", 1, 1, "n", dtype="bool")]
    cases = [[*operands(4, 1, 1, m, n, 8), padding(4, n)] for m, n in ((1, 300), (13, 40), (13, 0))]
    result = attend(q, k, v, allowed=allowed).result
    if form != "zeros":
        weights = plain(q, k, v, lambda x: where(allowed, x, constant(-np.inf, float32))).inputs[0]
        result = matmul(
            weights if form == "nan" else where(is_nan(weights), constant(0, float32), weights), v
        )
    empty = np.nan if form == "nan" else 0
    check(inputs, result, lambda *x: expected(*x[:3], hiding(x[3]), empty), *cases, tile="16x64")


@each_precision
def test_a_sink_and_a_cap_with_keys_and_values_that_lie_across(fast):
    shapes = (1, 2, 33, 5), (1, 2, 5, 77), (1, 2, 3, 77)
    inputs = q, *pair = [tensor(name, *shape) for name, shape in zip("qkv", shapes)]
    k, v = (transpose(x, order=(0, 1, 3, 2)) for x in pair)
    sink = np.array([9, -1], np.float32).reshape(2, 1, 1)
    result = attend(q, k, v, scale=2, cap=7, allowed=causal(q, k, 21), sink=constant(sink)).result

    def oracle(q, k, v):
        powers = np.exp(7 * np.tanh(q @ k * 2 / 7)) * within(33, 77, 21)
        return powers / (powers.sum(3, keepdims=True) + np.exp(sink)) @ v.swapaxes(2, 3)

    check(inputs, result, oracle, [normal(*shape) for shape in shapes], fast=fast)


def test_heads_are_split_and_joined_and_keys_are_gathered_in_the_kernel():
    q, pool, table = tensor("q", 1, 3, 32), tensor("pool", 1, 9, 32), tensor("table", "n", dtype="int64")
    k = split_heads(gather(pool, table, axis=1), 2)
    v = split_heads(gather(flip(pool, [2]), table, axis=1), 2)
    result = join_heads(attend(split_heads(q, 2), k, v).result)

    def oracle(q, pool, table):
        heads = (x.reshape(1, -1, 2, 16).swapaxes(1, 2) for x in (q, pool[:, table], pool[:, table, ::-1]))
        return expected(*heads).swapaxes(1, 2).reshape(1, 3, 32)

    arrays = [normal(1, 3, 32), normal(1, 9, 32), np.arange(150) % 9]
    compiled = check([q, pool, table], result, oracle, arrays)
    assert len(compiled.ptx) == 1
    with pytest.raises(InputError, match="index 9 is out of range"):
        compiled.run([*arrays[:2], np.arange(150) % 10])


@each_precision
def test_past_keys_are_joined_in_the_kernel(fast):
    (q, k, v), arrays = fixed(1, 2, 2, 3, 3, 16)
    past, values = tensor("past", 1, 2, "n", 16), rounded(normal(1, 2, 70, 16))
    result = attend(q, *(concat(past, x, axis=2) for x in (k, v))).result

    def oracle(q, k, v, past):
        return expected(q, *(np.concatenate([past, x], 2) for x in (k, v)))

    check([q, k, v, past], result, oracle, [*arrays, values], [*arrays, values[:, :, :0]], fast=fast)


def test_a_long_row_is_accurate_in_one_block():
    inputs, (q, k, v) = fixed(1, 1, 1, 1, 60_000, 4)
    case = [q * 0, k, np.full_like(v, 0.7)]
    check(inputs, attend(*inputs).result, expected, case, tolerance=1e-5, blocks_per_multiprocessor=0)


@pytest.mark.parametrize("form", ["float64", "symbolic head", "no softmax"])
def test_other_forms_run_as_separate_kernels(form):
    dtype, width = "float64" if form == "float64" else "float32", "d" if form == "symbolic head" else 4
    inputs = q, k, v = [tensor(name, 1, 2, 9, width, dtype=dtype) for name in "qkv"]
    scores = mul(matmul(q, transpose(k, order=(0, 1, 3, 2))), constant(0.25, q.dtype))
    if form == "no softmax":  # though it is the same as one
        powers = exp(sub(scores, reduce(scores, combiner="max", axes=(3,))))
        weights = div(mul(powers, powers), total(mul(powers, powers), (3,)))
    else:
        weights = softmax(add(scores, scores), 3)
    compiled = Compiled(inputs, matmul(weights, v))
    assert len(compiled.check(expected, [x.astype(dtype) for x in operands(1, 2, 2, 9, 9, 4)]).ptx) == 3
