"""Pooling agrees with ONNX Runtime."""

import pytest

from tests.frontend.onnx.operators.oracle import check

CASES = {
    "max with pads": (
        7,
        "float[N,3,M,K] x",
        "y = MaxPool <kernel_shape = [3, 2], pads = [1, 0, 2, 1], strides = [2, 1]> (x)",
    ),
    "max ceil dilated": (
        10,
        "float[1,2,M] x",
        "y = MaxPool <kernel_shape = [2], dilations = [2], strides = [3], ceil_mode = 1> (x)",
    ),
    "max of bytes": (
        12,
        "int8[1,2,M,K] x",
        'y = MaxPool <kernel_shape = [2, 2], auto_pad = "SAME_LOWER"> (x)',
    ),
    "indices": (
        8,
        "float[N,2,M,K] x",
        "y, yi = MaxPool <kernel_shape = [2, 3], strides = [2, 2], pads = [1, 1, 0, 1]> (x)",
    ),
    "column-major indices": (
        12,
        "float[2,2,M,K] x",
        "y, yi = MaxPool <kernel_shape = [2, 2], storage_order = 1> (x)",
    ),
    "average without padding": (
        7,
        "float[N,2,M,K] x",
        "y = AveragePool <kernel_shape = [3, 2], pads = [1, 1, 2, 0]> (x)",
    ),
    "average with padding": (
        7,
        "float[N,2,M] x",
        "y = AveragePool <kernel_shape = [3], pads = [1, 2], count_include_pad = 1> (x)",
    ),
    "average overhanging its padding": (
        19,
        "float[1,2,M] x",
        "y = AveragePool <kernel_shape = [3], strides = [3], pads = [1, 0], ceil_mode = 1, "
        "count_include_pad = 1> (x)",
    ),
    "average same": (
        11,
        "float[1,2,M,K] x",
        'y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], auto_pad = "SAME_UPPER"> (x)',
    ),
    "lp": (11, "float[1,2,M] x", "y = LpPool <kernel_shape = [3], p = 3, strides = [2]> (x)"),
    "global": (
        7,
        "float[N,3,M,K] x",
        "y = GlobalAveragePool(x) ymax = GlobalMaxPool(x) ylp = GlobalLpPool(x)",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime(name):
    check(*CASES[name])
