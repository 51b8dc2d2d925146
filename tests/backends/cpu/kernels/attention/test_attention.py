from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensmith
from tensmith import lang
from tensmith.base.dtypes import float32, int64
from tensmith.ir.expr.size import minimum
from tensmith.ir.graph.node import constant
from tensmith.ops.attention import all_masks, attend, band
from tensmith.ops.creation import iota, scalar
from tensmith.ops.elementwise import add, cast, div, exp, is_nan, less, maximum, mul, sub, where
from tensmith.ops.movement import expand, reshaped, sliced, transpose
from tensmith.ops.normalization import softmax
from tensmith.ops.products import matmul
from tensmith.ops.reduction import reduce, total
from tests.compiler.harness import (
    TARGETS,
    assert_close,
    check,
    normal,
    on_targets,
    program_of,
    run_program,
    tensor,
)

SMALL_CACHE = TARGETS[-1]  # its blocks hold few keys
LOWEST = np.finfo(np.float32).min


def expected(q, k, v, bias=0.0, empty=0.0):
    """The scores are rounded to float32 once masked, as a large mask swallows them."""
    k, v = (np.repeat(x.astype(np.float64), q.shape[1] // x.shape[1], 1) for x in (k, v))
    with np.errstate(invalid="ignore", over="ignore"):
        logits = (q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]) + bias).astype(q.dtype).astype(np.float64)
        powers = np.exp(logits - logits.max(3, keepdims=True, initial=-np.inf))
        return np.nan_to_num(powers / powers.sum(3, keepdims=True), nan=empty) @ v


def hiding(allowed, penalty=-np.inf):
    return np.where(allowed, 0, penalty).astype(np.float32)


def within(queries, keys, window=None):
    behind = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
    return (behind >= 0) & (behind < (window or keys))


def causal(q, k, window=None):
    past = scalar(k.shape[2] - q.shape[2], int64)
    return band(q.shape[2], k.shape[2], past, window and window - 1, 0)


def plain(q, k, v, mask):
    """As exporters write it, where a row with no keys is NaN."""
    scores = div(matmul(q, transpose(k, order=(0, 1, 3, 2))), constant(np.sqrt(q.shape[3]), q.dtype))
    return matmul(softmax(mask(scores), 3), v)


def operands(batch, heads, groups, queries, keys, width):
    k, v = normal(2, batch, groups, keys, width)
    return [normal(batch, heads, queries, width), k, v]


def symbolic(heads, groups, width):
    return [
        tensor("q", "b", heads, "m", width),
        tensor("k", "b", groups, "n", width),
        tensor("v", "b", groups, "n", width),
    ]


def check_cache(target, heads, groups, width, dtype, window):
    inputs = q, cache, before = (
        tensor("q", 1, heads, "tokens", width),
        tensor("cache", 2, groups, "capacity", width, dtype=dtype),
        tensor("before", "past", 0),
    )
    seen = cast(sliced(cache, 2, 0, minimum(before.shape[0] + q.shape[2], cache.shape[2])), dtype=float32)
    k, v = (sliced(seen, 0, half, 1) for half in (0, 1))
    program = program_of(inputs, attend(q, k, v, allowed=causal(q, k, window)).result, target=target)
    cases = []
    for tokens, past in (1, 0), (1, 6), (1, 255), (1, 801), (2, 530), (3, 17), (9, 0), (67, 590), (161, 1):
        cache = normal(2, groups, past + tokens + past % 2, width, dtype=dtype)
        cache[:, :, past + tokens :] = np.nan
        cases.append([normal(1, heads, tokens, width), cache, np.zeros((past, 0), np.float32)])
    for (q, cache, before), (actual,) in zip(cases, run_program(program, cases, target)):
        k, v = cache[:, None, :, : len(before) + q.shape[2]]
        assert_close(actual, expected(q, k, v, hiding(within(q.shape[2], k.shape[2], window))))
    assert program.inputs[1] in program.calls[-1].buffers, "the cache is read where it lies"


def test_threads_that_share_a_long_cache_give_the_same_bits():
    arrays = operands(1, 3, 1, 1, 3000, 32)
    variables = [lang.var(name, array.shape) for name, array in zip("qkv", arrays)]
    program, results = lang.function(variables, lang.attention(*variables)), set()
    for threads in 1, 4:
        with tensmith.compile(program, threads=threads) as model:
            results |= {model.run(dict(zip("qkv", arrays)))[0].tobytes() for _ in range(200)}
    (result,) = results
    assert_close(np.frombuffer(result, np.float32), expected(*arrays).ravel())


def test_parts_are_merged_in_concurrent_runs_and_after_failed_ones():
    arrays, table = operands(1, 2, 2, 1, 2100, 8), normal(9)
    variables = [lang.var(name, array.shape) for name, array in zip("qkv", arrays)]
    picks = lang.var("picks", (1, 2, 1, 2100), "int64")
    program = lang.function([*variables, picks], lang.attention(*variables, lang.take(table, picks)))
    good = np.arange(4200).reshape(1, 2, 1, 2100) % 9
    feeds, bad = dict(zip("qkv", arrays)), np.where(np.arange(2100) == 900, 99, good)

    def fail_and_run(_):
        with pytest.raises(tensmith.TensmithError, match="99"):
            model.run(feeds | {"picks": bad})
        return model.run(feeds | {"picks": good})[0].tobytes()

    with tensmith.compile(program, threads=3) as model, ThreadPoolExecutor(3) as callers:
        (result,) = set(callers.map(fail_and_run, range(60)))
    assert_close(np.frombuffer(result, np.float32), expected(*arrays, table[good]).ravel())


def test_the_widest_window_hides_nothing():
    inputs = q, k, v = tensor("q", 1, 2, "m", 4), tensor("k", 1, 2, 40, 4), tensor("v", 1, 2, 40, 4)
    allowed = band(q.shape[2], 40, scalar(5, int64), 2**63 - 1, 2**63 - 1)
    check(
        inputs, attend(q, k, v, allowed=allowed).result, expected, [operands(1, 2, 2, 9, 40, 4)], SMALL_CACHE
    )


@pytest.mark.parametrize("before", [False, True])
def test_positions_are_compared_exactly_at_any_magnitude(before):
    q, k, v = tensor("q", 6, 1, 2, 4), tensor("k", 6, 1, 40, 4), tensor("v", 6, 1, 40, 4)
    start, edge = (tensor(name, 6, 1, 1, 1, dtype="int64") for name in ("start", "edge"))
    places, top = add(iota(count=40, dtype=int64), start), 2**63 - 1
    result = attend(q, k, v, allowed=less(places, edge) if before else less(edge, places)).result
    starts = np.array([2**62, -(2**62), top - 39, ~top, ~top, top - 39]).reshape(6, 1, 1, 1)
    edges = np.array([2**62 + 5, 7 - 2**62, top - 3, ~top + 9, top, ~top]).reshape(6, 1, 1, 1)

    def oracle(q, k, v, starts, edges):
        return expected(q, k, v, hiding((np.less if before else np.greater)(starts + np.arange(40), edges)))

    check(
        [q, k, v, start, edge], result, oracle, [[*operands(6, 1, 1, 2, 40, 4), starts, edges]], SMALL_CACHE
    )


@on_targets
def test_one_kernel_decodes_and_prefills_from_a_cache(target):
    check_cache(target, 9, 3, 64, "float16", None)


@pytest.mark.parametrize(
    ("heads", "groups", "width", "dtype", "window", "target"),
    [
        (2, 2, 19, "float32", 1, TARGETS[-1]),
        (7, 1, 40, "float16", 37, TARGETS[-2]),
        (8, 2, 128, "float32", 300, TARGETS[-3]),
    ],
)
def test_sliding_windows(heads, groups, width, dtype, window, target):
    check_cache(target, heads, groups, width, dtype, window)


def padding(batch, keys):
    """On the right, on the left, of everything, and in holes."""
    places = np.arange(keys)
    rows = [places < keys // 3, places > keys // 2, places < 0, (places % 5 == 2) & (places < keys - 9)]
    return np.array(rows[:batch])[:, None, None]


@pytest.mark.parametrize("with_causal", [False, True])
def test_additive_masks_hide_only_what_they_outweigh(with_causal):
    inputs = q, k, v, bias = [*symbolic(2, 2, 8), tensor("bias", "b", 1, 1, "n")]

    def mask(scores):
        scores = add(scores, bias)
        return where(causal(q, k), scores, constant(-np.inf, float32)) if with_causal else scores

    def oracle(q, k, v, bias):
        return expected(q, k, v, bias + hiding(within(q.shape[2], k.shape[2]) | (not with_causal)), np.nan)

    cases = []
    for penalty in -np.inf, LOWEST, -(2.0**40), -3:
        for queries, keys in (1, 300), (40, 70):
            cases.append([*operands(4, 2, 2, queries, keys, 8), hiding(padding(4, keys), penalty)])
    q_, k_, v_ = operands(1, 2, 2, 40, 70, 8)
    cases.append([q_, k_, v_, hiding(padding(1, 70), -10000)])
    for loud in 1e6, np.nan:  # a hidden key that makes itself heard
        k_ = k_.copy()
        k_[:, :, 30] = loud
        cases.append([abs(q_), k_, v_, hiding(padding(1, 70), -10000)])
    check(inputs, plain(q, k, v, mask), oracle, cases, SMALL_CACHE)


@pytest.mark.parametrize("kind", ["bool", "inverted", "lengths", "added", "filled"])
def test_hidden_values_are_not_read(kind):
    q, k, v = tensor("q", 3, 2, 21, 8), tensor("k", 3, 2, 50, 8), tensor("v", 3, 2, 50, 8)
    allowed, lengths = tensor("allowed", 3, 1, 1, 50, dtype="bool"), tensor("lengths", 3, dtype="int64")
    places, ends = iota(count=k.shape[2], dtype=int64), reshaped(lengths, (q.shape[0], 1, 1, 1))
    lowest, nothing = constant(LOWEST, float32), constant(-np.inf, float32)
    masks = {
        "bool": lambda x: where(allowed, x, nothing),
        "inverted": lambda x: where(less(sub(ends, scalar(1, int64)), places), nothing, x),
        "lengths": lambda x: where(all_masks(less(places, ends), allowed), x, nothing),
        "added": lambda x: add(x, where(allowed, constant(0, float32), constant(-10000, float32))),
        "filled": lambda x: where(allowed, x, lowest),
    }
    arrays, counts = operands(3, 2, 2, 21, 50, 8), np.array([2**63 - 1, 1, 17])
    seen = (np.arange(50) < counts[:, None])[:, None, None]
    right = expected(*arrays, hiding(seen))
    arrays[2] = np.where(seen.swapaxes(2, 3), arrays[2], np.float32(np.nan))
    result = plain(q, k, v, masks[kind])
    check([q, k, v, allowed, lengths], result, lambda *_: right, [[*arrays, seen, counts]], SMALL_CACHE)


def test_a_query_with_no_keys_gives_zeros_or_nan_as_its_softmax_does():
    inputs = q, k, v, allowed = [*symbolic(2, 2, 8), tensor("allowed", "b", 1, 1, "n", dtype="bool")]
    cases = [[*operands(4, 2, 2, m, n, 8), padding(4, n)] for m, n in ((1, 600), (13, 40), (1, 0), (13, 0))]
    unguarded = plain(q, k, v, lambda x: where(allowed, x, constant(-np.inf, float32)))
    for result, empty in (attend(q, k, v, allowed=allowed).result, 0), (unguarded, np.nan):
        check(
            inputs, result, lambda *x, empty=empty: expected(*x[:3], hiding(x[3]), empty), cases, SMALL_CACHE
        )


@pytest.mark.parametrize(("queries", "keys"), [(1, 520), (45, 45), (70, 100)])
def test_constant_masks_and_repeated_heads(queries, keys):
    inputs = q, *pair = [tensor("q", 1, 6, queries, 8), *(tensor(name, 1, 2, keys, 8) for name in "kv")]
    k, v = (
        reshaped(expand(reshaped(x, (1, 2, 1, keys, 8)), shape=(1, 2, 3, keys, 8)), (1, 6, keys, 8))
        for x in pair
    )
    bias = hiding(within(queries, keys, 33), LOWEST)
    result, cases = plain(q, k, v, lambda x: add(x, constant(bias))), [operands(1, 6, 2, queries, keys, 8)]
    assert check(inputs, result, lambda *x: expected(*x, bias), cases, SMALL_CACHE) == ["attention"]


def test_a_sink_and_a_cap_in_float64_with_keys_and_values_that_lie_across():
    shapes = {"q": ("m", 5), "k": (5, "n"), "v": (3, "n")}
    inputs = q, *pair = [tensor(name, 1, 2, *shape, dtype="float64") for name, shape in shapes.items()]
    k, v = (transpose(x, order=(0, 1, 3, 2)) for x in pair)
    sink = np.array([9.0, -1]).reshape(2, 1, 1)
    result = attend(q, k, v, scale=2, cap=7, allowed=causal(q, k, 21), sink=constant(sink)).result

    def oracle(q, k, v):
        powers = np.exp(7 * np.tanh(q @ k * 2 / 7)) * within(q.shape[2], k.shape[3], 21)
        return powers / (powers.sum(3, keepdims=True) + np.exp(sink)) @ v.swapaxes(2, 3)

    sizes = [((m, 5), (5, n), (3, n)) for m, n in ((1, 90), (33, 77), (9, 4))]
    cases = [[normal(1, 2, *shape, dtype=np.float64) for shape in shapes] for shapes in sizes]
    check(inputs, result, oracle, cases, SMALL_CACHE, 1e-12)


@pytest.mark.parametrize("kind", ["written out", "guarded", "squared"])
def test_other_ways_to_write_the_weights(kind):
    inputs = q, k, v = tensor("q", 1, 2, 31, 4), tensor("k", 1, 2, 150, 4), tensor("v", 1, 2, 150, 4)
    scores = mul(matmul(q, transpose(k, order=(0, 1, 3, 2))), constant(0.5, float32))
    powers = exp(sub(scores, reduce(scores, combiner="max", axes=(3,))))
    weights = div(powers, total(powers, (3,)))
    if kind == "guarded":
        weights = where(is_nan(weights), constant(0, float32), weights)
    elif kind == "squared":  # which is no softmax, and is the same as twice the scale
        weights = div(mul(weights, weights), total(mul(weights, weights), (3,)))
    cases = [operands(1, 2, 2, 31, 150, 4)]
    cases[0][0][0, 0, 0] = np.nan

    def oracle(q, k, v):
        return expected(q * (2 if kind == "squared" else 1), k, v, empty=0 if kind == "guarded" else np.nan)

    assert check(inputs, matmul(weights, v), oracle, cases, SMALL_CACHE) == ["attention"]


def test_a_guard_hides_the_nan_of_powers_that_all_vanish_under_a_floor():
    inputs = q, k, v = tensor("q", 1, 2, 3, 4), tensor("k", 1, 2, 9, 4), tensor("v", 1, 2, 9, 4)
    scores = mul(matmul(q, transpose(k, order=(0, 1, 3, 2))), constant(0.5, float32))
    floors = np.array([0, 500], np.float32).reshape(2, 1, 1)
    powers = exp(sub(scores, maximum(reduce(scores, combiner="max", axes=(3,)), constant(floors))))
    weights = div(powers, total(powers, (3,)))
    result = matmul(where(is_nan(weights), constant(0, float32), weights), v)
    check(inputs, result, lambda *x: expected(*x) * (floors == 0), [operands(1, 2, 2, 3, 9, 4)], SMALL_CACHE)
