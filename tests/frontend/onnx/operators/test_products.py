"""Matrix products and convolution agree with ONNX Runtime."""

import pytest

from tests.frontend.onnx.operators.oracle import check

CASES = {
    "vector by matrix": (13, "float[K] a, float[N,K,M] b", "y = MatMul(a, b)"),
    "matrix by vector": (9, "float[N,M,K] a, float[K] b", "y = MatMul(a, b)"),
    "vector by vector": (13, "double[K] a, double[K] b", "y = MatMul(a, b)"),
    "broadcast batches": (7, "float[N,1,M,K] a, float[3,K,2] b", "y = MatMul(a, b)"),
    "integer product": (13, "int32[N,K] a, int32[K,M] b", "y = MatMul(a, b)"),
    "gemm transposed and scaled": (
        7,
        "float[K,N] a, float[M,K] b, float[N,1] c",
        "y = Gemm <transA = 1, transB = 1, alpha = 0.5, beta = -2.0> (a, b, c)",
    ),
    "gemm without c": (11, "float[N,4] a, float[4,M] b", "y = Gemm <alpha = 3.0> (a, b)"),
    "conv with uneven pads": (
        7,
        "float[N,3,M,8] x, float[4,3,3,2] w, float[4] b",
        "y = Conv <pads = [1, 0, 2, 3], strides = [2, 1]> (x, w, b)",
    ),
    "grouped dilated conv": (
        11,
        "float[N,6,M] x, float[4,3,3] w",
        "y = Conv <group = 2, dilations = [2]> (x, w)",
    ),
    "depthwise conv with multiplier": (
        11,
        "float[1,3,M,K] x, float[6,1,3,3] w",
        'y = Conv <group = 3, auto_pad = "SAME_UPPER", strides = [2, 2]> (x, w)',
    ),
    "conv same lower": (
        11,
        "float[1,2,M,K] x, float[3,2,2,4] w",
        'y = Conv <auto_pad = "SAME_LOWER", strides = [1, 3]> (x, w)',
    ),
    "conv in three dimensions": (
        11,
        "float[2,2,K,4,5] x, float[3,2,2,2,3] w",
        'y = Conv <auto_pad = "VALID"> (x, w)',
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime(name):
    check(*CASES[name])


@pytest.mark.parametrize(
    "attributes",
    [
        "strides=[2,3], pads=[1,0,0,1], output_padding=[1,2]",
        "strides=[2,4], dilations=[2,3], group=2",
        "pads=[3,0,0,1], dilations=[2,1], group=2",
        "strides=[3,2], pads=[4,1,1,1], output_padding=[2,1], group=2",
        'strides=[2,2], auto_pad="SAME_LOWER"',
    ],
)
def test_transposed_convolution(attributes):
    bias = "" if "group" in attributes else ", b"
    check(
        18, "float[N,4,M,K] x, float[4,3,3,2] w, float[3] b", f"y = ConvTranspose<{attributes}>(x, w{bias})"
    )


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
def test_transposed_convolution_with_a_kernel_smaller_than_its_stride(mode):
    forms = ["", ", output_padding=[1,1]", ", output_padding=[2,3]", ", dilations=[1,2]"]
    nodes = (
        f'y{n} = ConvTranspose<auto_pad="{mode}", strides=[3,4]{form}>(x, w, b)'
        for n, form in enumerate(forms)
    )
    check(18, "float[N,2,M,K] x, float[2,3,1,2] w, float[3] b", " ".join(nodes))


@pytest.mark.parametrize("mode", ["NOTSET", "SAME_UPPER", "SAME_LOWER"])
def test_transposed_convolution_to_a_given_shape(mode):
    nodes = (
        f'y{n} = ConvTranspose<auto_pad="{mode}", strides=[3], output_shape=[{n}]>(x, w, b)'
        for n in range(7, 11)
    )
    check(18, "float[1,2,3] x, float[2,3,2] w, float[3] b", " ".join(nodes))


def test_einsum():
    check(
        18,
        "float[N,M,K] a, float[N,K,K] b, float[K] c, float[1,M,1] d",
        """y1 = Einsum<equation="bik, bkj -> jbi">(a, b)  y2 = Einsum<equation="...ii">(b)
        y3 = Einsum<equation="...ik,...kj,j->...">(a, b, c)  y4 = Einsum<equation="bik,a">(a, c)
        y5 = Einsum<equation="bik,bik->bk">(a, d)""",
        atol=1e-4,
    )
