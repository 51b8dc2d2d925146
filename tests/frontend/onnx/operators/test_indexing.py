"""Operators that pick elements agree with ONNX Runtime."""

import itertools

import numpy as np
import pytest

import tensmith
from tensmith.ir.expr.size import atom_of, minimum, substitute, symbol
from tests.frontend.onnx.models import imported
from tests.frontend.onnx.operators.oracle import check, model_of

CASES = {
    "gather": (11, "float[N,M,K] x, int32[2,N] i", "y = Gather <axis = -2> (x, i)"),
    "gather the last": (11, "float[N,M] x", "y = Gather <axis = 1> (x, last)", "int64 last = {-1}"),
    "gather elements": (11, "float[M,K] x, int64[2,N] i", "y = GatherElements <axis = 1> (x, i)"),
    "gather nd": (11, "bool[M,K,N] x, int64[N,2] i", "y = GatherND(x, i)"),
    "gather nd in batches": (12, "float[N,M,K] x, int64[N,3,1] i", "y = GatherND <batch_dims = 1> (x, i)"),
    "triangles": (14, "float[2,N,M] x, int64 i", "y = Trilu(x) ylower = Trilu <upper = 0> (x, i)"),
    "slice by attribute": (9, "float[N,M] x", "y = Slice <starts = [1, -3], ends = [1000, -1]> (x)"),
    "slice up to a size": (
        11,
        "float[8] table, float[M] x",
        "n = Shape(x) y = Slice(table, zero, n)",
        "int64[1] zero = {0}",
    ),
    "slice from a size of either sign": (
        11,
        "float[M] x, float[K] z",
        "k = Shape(z) first = Sub(k, five) y = Slice(x, first, end)",
        "int64[1] five = {5}, int64[1] end = {2147483647}",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime(name):
    check(*CASES[name])


def slice_model(start, end, step):
    constants = f"int64[1] a = {{{start}}}, int64[1] b = {{{end}}}, int64[1] c = {{{step}}}"
    return model_of(13, "int64[N] x", 'y = Slice(x, a, b, "", c)', constants)


BOUNDS = (-(2**63), -(2**31), -7, -2, -1, 0, 1, 3, 2**31 - 1, 2**63 - 1)


@pytest.mark.parametrize("step", [1, 2, -1, -3, 2**63 - 1, -(2**63)])
def test_a_symbolic_slice_takes_what_python_takes(step):
    for start, end in itertools.product(BOUNDS, BOUNDS):
        graph = imported(slice_model(start, end, step))
        node = graph.outputs["y"]
        for n in range(9):
            at = {atom_of(symbol("N")): n}
            # Unlike Python, ONNX moves a start that lies before the axis onto its first element.
            expected = list(range(n)[max(start, -n) : end : step])
            first, stride = substitute(node.attributes.get("start", 0), at), node.attributes.get("step", 1)
            assert [first + k * stride for k in range(substitute(node.shape[0], at))] == expected
            assert all(substitute(check.margin, at) >= 0 for check in graph.checks)


@pytest.mark.parametrize(("start", "end", "step"), [(1, 2**63 - 1, 2), (-1, -(2**63), -1), (-3, -1, 1)])
def test_a_compiled_slice_serves_short_and_empty_axes(start, end, step):
    with tensmith.compile(slice_model(start, end, step)) as program:
        for x in map(np.arange, range(6)):
            np.testing.assert_array_equal(program.run({"x": x})[0], x[start:end:step])


@pytest.mark.parametrize(
    ("start", "end", "size"),
    [(0, 2**63 - 1, symbol("N")), (0, 8, minimum(symbol("N"), 8)), (-4, 2**31 - 1, minimum(symbol("N"), 4))],
)
def test_common_slices_have_simple_sizes(start, end, size):
    assert imported(slice_model(start, end, 1)).outputs["y"].shape == (size,)
