"""Tensors made from sizes agree with ONNX Runtime."""

import pytest

from tests.frontend.onnx.operators.oracle import check

CASES = {
    "shape and size": (
        15,
        "float[N,M,K] x",
        "y = Shape <start = -2> (x) yclamped = Shape <start = -9, end = 1> (x) ysize = Size(x)",
    ),
    "zeros of a shape": (
        9,
        "float[N,M] x",
        "s = Shape(x) y = ConstantOfShape(s) yfull = ConstantOfShape <value = int32[1] {7}> (s)",
    ),
    "range up to a size": (11, "float[M] x", "n = Size(x) y = Range(two, n, two)", "int64 two = {2}"),
    "range down from a size": (
        11,
        "float[M] x",
        "n = Size(x) y = Range(n, stop, step)",
        "int64 stop = {6}, int64 step = {-5}",
    ),
    "arithmetic on sizes": (
        13,
        "float[M] x",
        "s = Shape(x) h = Div(s, two) r = Mod(s, two) t = Add(h, r) y = ConstantOfShape(t)",
        "int64[1] two = {2}",
    ),
    "a size as a float": (13, "float[N,M] x", "n = Size(x) f = Cast <to = 1> (n) r = Sqrt(f) y = Div(x, r)"),
    "constants of each form": (
        13,
        "float[2] x",
        "c = Constant <value_floats = [1.0, 2.0]> () y = Mul(x, c) yi = Constant <value_int = 3> ()",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime(name):
    check(*CASES[name])
