"""Reductions agree with ONNX Runtime."""

import pytest

from tests.frontend.onnx.operators.oracle import check

CASES = {
    "axes as attributes": (
        7,
        "float[N,M,K] x",
        "y = ReduceMean <axes = [2, 0], keepdims = 0> (x) yall = ReduceSum(x)",
    ),
    "axes as inputs": (
        18,
        "float[N,M,K] x",
        "y = ReduceL2(x, axes) ylse = ReduceLogSumExp(x, axes)",
        "int64[1] axes = {-2}",
    ),
    "no axes and no reduction": (18, "float[N,M] x", "y = ReduceMean <noop_with_empty_axes = 1> (x)"),
    "integers": (
        13,
        "int32[N,M] x",
        "y = ReduceMean <axes = [1]> (x) ymin = ReduceMin <axes = [0]> (x) yl1 = ReduceL1(x)",
    ),
    "a scalar": (13, "float x", "y = ReduceMax(x)"),
    "ties": (
        13,
        "int32[N,M] i",
        "y = ArgMax <axis = 1> (i) ylast = ArgMin <axis = -1, select_last_index = 1, keepdims = 0> (i)",
    ),
    "running sums": (
        11,
        "int64[N,M] x",
        "y = CumSum(x, axis) yback = CumSum <exclusive = 1, reverse = 1> (x, axis)",
        "int32 axis = {-1}",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime(name):
    check(*CASES[name])
