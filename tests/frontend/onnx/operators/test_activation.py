"""Activations agree with ONNX Runtime."""

import pytest

from tests.frontend.onnx.operators.oracle import check

CASES = {
    "clip by attributes": (
        7,
        "float[N,M] x",
        "y = Clip <min = -0.5, max = 0.25> (x) ylow = Clip <min = 0.0> (x)",
    ),
    "clip by inputs": (
        11,
        "float[M] x, float low, float high",
        'y = Clip(x, low, high) yhigh = Clip(x, "", high)',
    ),
    "clip of integers": (12, "int32[M] x", "y = Clip(x, low)", "int32 low = {-2}"),
    "gelu": (20, "float[N,M] x", 'y = Gelu(x) ytanh = Gelu <approximate = "tanh"> (x)'),
    "exponential units": (7, "float[M] x", "y = Elu <alpha = 0.5> (x) ys = Selu(x) yp = Softplus(x)"),
    "leaky units": (7, "float[N,3,M] x, float[3,1] slope", "y = PRelu(x, slope) yleaky = LeakyRelu(x)"),
    "dropout at inference": (7, "float[M] x", "y = Dropout <ratio = 0.3> (x)"),
    "dropout's mask": (12, "float[N,M] x", "y, ymask = Dropout(x)"),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime(name):
    check(*CASES[name])
