"""Shapes, bounds and axes that only a run can tell."""

import numpy as np
import pytest

import tensmith
from tensmith.base.errors import InputError, UnsupportedError
from tensmith.ir.expr.piecewise import shortened
from tensmith.ir.expr.size import maximum, minimum, symbol
from tests.frontend.onnx.models import agrees, imported, numbers, parse

HUGE = 2**63 - 1

# A node, and its integer operands: first some that are valid, and then some that are not.
CASES = {
    "Reshape (x, a)": (
        [[[0, -1]], [[-1, 1]], [[6, 4]]],
        [[[5, 5]], [[-1, -1]], [[-2, 12]], [[HUGE, HUGE]], [[2**32, 2**32]]],
    ),
    "Expand (x, a)": (
        [[[2, 1, 1, 1]], [[0, 2, 3, 4]]],
        [[[1, 1, 1, 5]], [[2**50, 1, 1, 1]], [[HUGE, 1, 1, 1]]],
    ),
    "Slice (x, a, b)": ([[[1], [HUGE]], [[-HUGE - 1], [-1]], [[5], [1]]], []),
    "Slice (x, a, b, c, d)": (
        [[[-1], [-HUGE], [-1], [-2]], [[0], [9], [1], [2]], [[1], [0], [0], [3]], [[-9], [-9], [2], [-1]]],
        [[[0], [1], [0], [0]], [[0], [1], [3], [1]]],
    ),
    'Pad (x, a, "", b)': (
        [[[2, -1], [-1]], [[-1, 0], [1]]],
        [[[-9, 0], [0]], [[HUGE, HUGE], [0]], [[-HUGE - 1, 0], [0]]],
    ),
    "ReduceMax <keepdims = 0> (x, a)": ([[[0, 1]], [[-1, 0]], [[2, 1]]], [[[1, -2]], [[0, 3]]]),
    "Unsqueeze (x, a)": ([[[0]], [[-1]], [[2]]], [[[4]]]),
}


def feeds(operands):
    return {"x": numbers(2, 3, 4)} | {name: np.array(values) for name, values in zip("abcd", operands)}


@pytest.mark.parametrize("node", CASES)
def test_one_compilation_serves_all_values_and_refuses_impossible_ones(node):
    valid, invalid = CASES[node]
    declared = "".join(f", int64[{len(values)}] {name}" for name, values in zip("abcd", valid[0]))
    model = parse(f"(float[2, 3, 4] x{declared}) => (float[] y) {{ y = {node} }}")
    agrees(model, *map(feeds, valid))
    with tensmith.compile(model) as program:
        for operands in invalid:
            with pytest.raises(InputError):
                program.run(feeds(operands))


def test_sizes_may_pass_through_floats():
    model = parse("""(float[n] x) => (float[?] y) <float scale = {0.7}, int64[1] zero = {0}> {
        size = Shape (x)
        real = Cast <to = 1> (size)
        scaled = Mul (real, scale)
        whole = Floor (scaled)
        end = Cast <to = 7> (whole)
        y = Slice (x, zero, end) }""")
    agrees(model, *({"x": numbers(n)} for n in (1, 10, 33)))


def test_known_sizes_stay_known_and_a_value_read_twice_is_one_size():
    graph = imported(
        parse("""(int64[1] n) => (float[] y, float[] z) <int64[1] three = {3}> {
        shape = Concat <axis = 0> (three, n)
        y = ConstantOfShape (shape)
        z = ConstantOfShape (n) }""")
    )
    assert graph.outputs["y"].shape == (3, *graph.outputs["z"].shape)


def test_a_rank_that_depends_on_the_run_is_refused():
    with pytest.raises(UnsupportedError, match="length of its shape must be known"):
        imported(parse("(float[4] x, int64[k] shape) => (float[] y) { y = Reshape (x, shape) }"))


def test_sizes_stay_short_through_chains_of_broadcasts_and_slices():
    steps = " ".join(f"v{k + 1} = Add (v{k}, {'ab'[k % 2]})" for k in range(30))
    model = parse(f"(float[i] v0, float[j] a, float[k] b) => (float[] v30) {{ {steps} }}")
    assert len(str(imported(model).outputs["v30"])) < 80
    agrees(
        model, *({"v0": numbers(i), "a": numbers(j), "b": numbers(k)} for i, j, k in ((1, 5, 1), (1, 1, 0)))
    )

    n = symbol("n")
    assert shortened(minimum(n + maximum(3 - n, 0), n)) == n
    assert shortened(minimum(n, 40)) == minimum(n, 40)
    assert shortened(maximum(n, 2)) == maximum(n, 2)


def test_a_size_named_by_an_expression_is_a_size_of_its_own():
    model = parse("""(float[p] past, float[t] new, float["p + t"] mask) => (float[] y) {
        all = Concat <axis = 0> (past, new)
        y = Mul (all, mask) }""")
    agrees(
        model, *({"past": numbers(p), "new": numbers(t), "mask": numbers(p + t)} for p, t in ((0, 3), (4, 1)))
    )
