import numpy as np
import pytest

from tensmith.base.dtypes import float32
from tensmith.ir.graph.node import constant
from tensmith.ops.elementwise import add, is_nan, mul, where
from tensmith.ops.movement import flip, reshape, transpose
from tensmith.ops.normalization import layer_norm, log_softmax, softmax
from tensmith.ops.products import matmul
from tensmith.ops.reduction import total
from tests.compiler.harness import TARGETS, check, normal, on_targets, tensor

LENGTHS = (1, 2, 7, 8, 9, 15, 16, 17, 31, 33, 127)


def numpy_softmax(x, axis=-1):
    with np.errstate(invalid="ignore"):
        powers = np.exp(x.astype(np.float64) - x.max(axis, keepdims=True, initial=-np.inf))
        return powers / powers.sum(axis, keepdims=True)


@on_targets
def test_softmax_is_one_kernel_at_any_length(target):
    x = tensor("x", "rows", "n")
    cases = [[normal(rows, n) * 30] for rows in (0, 1, 5) for n in (0, *LENGTHS)]
    assert len(check([x], softmax(x, 1), numpy_softmax, cases, target)) == 1


@on_targets
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_softmax_on_any_axis(target, axis):
    x = tensor("x", 3, 17, 9)
    check([x], softmax(x, axis), lambda a: numpy_softmax(a, axis), [[normal(3, 17, 9)]], target)


@on_targets
@pytest.mark.parametrize("n", [3, 16, 47])
def test_layer_norm_takes_in_what_feeds_it(target, n):
    x, y, scale, bias = tensor("x", 2, "s", n), tensor("y", 2, "s", n), normal(n), normal(n) + 1
    result = layer_norm(add(x, y), constant(scale), constant(bias), 2, 1e-5)[0]

    def oracle(a, b):
        z = a.astype(np.float64) + b
        return (z - z.mean(-1, keepdims=True)) / np.sqrt(z.var(-1, keepdims=True) + 1e-5) * scale + bias

    assert len(check([x, y], result, oracle, [[normal(2, 5, n), normal(2, 5, n) ** 2]], target)) == 1


@on_targets
@pytest.mark.parametrize(
    ("queries", "keys", "depth", "width"),
    [("q", "k", 32, 32), ("q", "k", 5, 19), (50, 37, 16, 8), (1, 9, 1, 1)],
)
def test_attention_is_one_kernel(target, queries, keys, depth, width):
    inputs = q, k, v, mask = (
        tensor("q", "b", queries, 3, depth),
        tensor("k", "b", keys, 3, depth),
        tensor("v", "b", keys, 1, width),  # shared by the heads
        tensor("mask", "b", 3, queries, keys),
    )
    scores = matmul(transpose(q, order=(0, 2, 1, 3)), transpose(k, order=(0, 2, 3, 1)))
    weights = softmax(add(mul(scores, constant(0.25, float32)), mask), 3)
    weights = where(is_nan(weights), constant(0, float32), weights)
    heads = transpose(matmul(weights, transpose(v, order=(0, 2, 1, 3))), order=(0, 2, 1, 3))
    result = reshape(heads, shape=(*heads.shape[:2], 3 * width))

    def oracle(q, k, v, mask):
        weights = np.nan_to_num(numpy_softmax(np.einsum("bqhd,bkhd->bhqk", q, k) / 4 + mask))
        return np.einsum("bhqk,bkd->bqhd", weights, v[:, :, 0]).reshape(*q.shape[:2], 3 * width)

    def case(m, n):
        hidden = np.where(normal(2, 3, m, n) > 1, -np.inf, 0).astype(np.float32)
        return [normal(2, m, 3, depth), normal(2, n, 3, depth) / 2, normal(2, n, 1, width), hidden]

    sizes = (
        [(0, 3), (3, 0), (1, 1), (7, 17), (16, 16), (5, 65), (350, 131)] if keys == "k" else [(queries, keys)]
    )
    assert check(inputs, result, oracle, [case(*size) for size in sizes], target)[-1] == "attention"


@pytest.mark.parametrize("axis", [0, 1])
def test_a_view_that_one_pass_reads_at_two_places_gives_each_its_own_element(axis):
    x = tensor("x", "n", "n")
    view = flip(x, [0])
    result = add(mul(view, total(view, (1,))), flip(view, [axis]))

    def oracle(a):
        return a[::-1] * a[::-1].sum(1, keepdims=True) + np.flip(a[::-1], axis)

    assert len(check([x], result, oracle, [[normal(n, n)] for n in (1, 5, 37)], TARGETS[-1])) == 1


@on_targets
def test_rows_share_a_vector_for_their_logarithms(target):
    x, shift = tensor("x", 2, "rows", "n"), tensor("shift", 2, "rows", 1)
    cases = [[normal(2, m, n), normal(2, m, 1)] for m in (0, 1, 7, 16, 19) for n in (1, 10, 33, 700, 4099)]
    y = add(log_softmax(x, 2), shift)
    assert len(check([x, shift], y, lambda a, b: np.log(numpy_softmax(a)) + b, cases, target)) == 1
