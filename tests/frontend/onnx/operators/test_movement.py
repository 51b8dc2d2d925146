"""Operators that rearrange elements agree with ONNX Runtime."""

import pytest

from tensmith.ir.expr.size import symbol
from tests.frontend.onnx.models import imported
from tests.frontend.onnx.operators.oracle import check, model_of

CASES = {
    "reshape copies and infers": (
        7,
        "float[N,M,6] x",
        "y = Reshape(x, shape)",
        "int64[3] shape = {0, -1, 2}",
    ),
    "reshape to a computed shape": (
        11,
        "float[N,M,6] x",
        "s = Shape(x) m = Gather(s, one) u = Unsqueeze <axes = [0]> (m) t = Concat <axis = 0> (rest, u) "
        "y = Reshape(x, t)",
        "int64 one = {1}, int64[2] rest = {-1, 3}",
    ),
    "flatten": (
        11,
        "float[N,M,K] x",
        "y = Flatten <axis = -1> (x) y0 = Flatten <axis = 0> (x) y3 = Flatten <axis = 3> (x)",
    ),
    "squeeze by attribute": (
        11,
        "float[1,N,1] x",
        "y = Squeeze <axes = [-1]> (x) yu = Unsqueeze <axes = [4, 0]> (x)",
    ),
    "squeeze everything": (13, "float[1,3,1] x", "y = Squeeze(x)"),
    "transpose": (7, "int64[N,M,K] x", "y = Transpose(x) yp = Transpose <perm = [1, 2, 0]> (x)"),
    "expand as PyTorch exports it": (
        13,
        "float[N,1] x, float[M] z",
        "m = Shape(z) s = Concat <axis = 0> (keep, m) e = Equal(s, keep) t = Where(e, one, s) "
        "y = Expand(x, t)",
        "int64[1] keep = {-1}, int64[1] one = {1}",
    ),
    "concat": (11, "float[N,M] a, float[N,K] b", "y = Concat <axis = -1> (a, b, a)"),
    "split by attribute": (11, "float[N,5] x", "y, y2 = Split <axis = 1, split = [2, 3]> (x)"),
    "split evenly": (13, "float[M,2] x", "c = Concat <axis = 0> (x, x) y, y2 = Split(c)"),
    "split with a short last part": (18, "float[M] x", "y, y2 = Split <num_outputs = 2> (x)"),
    "tile": (7, "float[N,M] x", "y = Tile(x, repeats)", "int64[2] repeats = {2, 3}"),
    "pad by attribute": (7, "float[N,M] x", "y = Pad <pads = [1, -2, 0, 3], value = 1.5> (x)"),
    "pad by reflection": (
        11,
        "float[K,M] x",
        'y = Pad <mode = "reflect"> (x, pads)',
        "int64[4] pads = {2, 1, 1, 3}",
    ),
    "pad with edges after a crop": (
        18,
        "float[N,M] x",
        'y = Pad <mode = "edge"> (x, pads, "", axes)',
        "int64[2] pads = {-2, 3}, int64[1] axes = {-1}",
    ),
    "pad by wrapping": (
        19,
        "int32[K,M] x",
        'y = Pad <mode = "wrap"> (x, pads)',
        "int64[4] pads = {2, 4, 1, 0}",
    ),
    "depth and space": (
        11,
        "float[N,8,M,K] x",
        'y = DepthToSpace <blocksize = 2, mode = "CRD"> (x) yback = SpaceToDepth <blocksize = 2> (y)',
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime(name):
    check(*CASES[name])


def test_shape_arithmetic_folds_away_and_an_inferred_size_divides_exactly():
    graph = imported(model_of(*CASES["reshape to a computed shape"]))
    assert graph.outputs["y"].shape == (2 * symbol("N"), 3, symbol("M"))
    assert [node.op.name for node in graph.nodes] == ["reshape"]
    assert graph.checks == ()
