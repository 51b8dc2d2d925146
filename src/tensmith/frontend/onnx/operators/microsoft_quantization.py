"""What ONNX Runtime's quantiser writes beside QLinearConv: float operators between quantised tensors."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from tensmith.base.dtypes import DType, float32, int8, int16, int64, uint8
from tensmith.base.errors import ModelError
from tensmith.frontend.onnx.call import OnnxCall, single
from tensmith.frontend.onnx.operators.activation import leaky_relu
from tensmith.frontend.onnx.operators.microsoft import dynamic_quantize_matmul, normalized_embeddings, plus
from tensmith.frontend.onnx.operators.microsoft_activation import CONVOLUTION
from tensmith.frontend.onnx.operators.movement import concat
from tensmith.frontend.onnx.operators.normalization import softmax
from tensmith.frontend.onnx.operators.pooling import max_pool
from tensmith.frontend.onnx.operators.products import scaled
from tensmith.frontend.onnx.operators.quantization import (
    dequantize_linear,
    matmul_integer,
    qlinear_conv,
    quantize_linear,
)
from tensmith.frontend.onnx.operators.recurrent import lstm
from tensmith.frontend.onnx.operators.windows import read_windows
from tensmith.frontend.onnx.registry import extension
from tensmith.ir.graph.node import Node, Op, require
from tensmith.ops import elementwise, quantization
from tensmith.ops.creation import iota, scalar, settle
from tensmith.ops.elementwise import cast, div, mul
from tensmith.ops.indexing import gather
from tensmith.ops.movement import channels_first, channels_last, row, transpose
from tensmith.ops.pooling import average_pool
from tensmith.ops.reduction import mean
from tensmith.ops.windows import pool

extension("com.microsoft.QuantizeLinear", axis=1)(quantize_linear)
extension("com.microsoft.DequantizeLinear", axis=1)(dequantize_linear)


def _real(q: Node, scale: Node, zero: Node | None) -> Node:
    return quantization.dequantize(q, single(scale), zero and single(zero))


def _codes(x: Node, scale: Node, zero: Node | None, dtype: DType) -> Node:
    require(dtype.is_integer and dtype.bits <= 16, f"it cannot quantise to {dtype}")
    return quantization.saturate(div(x, single(scale)), zero and single(zero), dtype)


def _binary(name: str, apply: Op) -> None:
    @extension(f"com.microsoft.QLinear{name}")
    def convert(
        call: OnnxCall,
        a: Node,
        a_scale: Node,
        a_zero: Node | None,
        b: Node,
        b_scale: Node,
        b_zero: Node | None,
        scale: Node,
        zero: Node | None = None,
    ) -> Node:
        return _codes(apply(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), scale, zero, a.dtype)


def _unary(name: str, apply: Callable[[OnnxCall, Node], Node], **attributes: Any) -> None:
    @extension(f"com.microsoft.QLinear{name}", **attributes)
    def convert(
        call: OnnxCall, x: Node, x_scale: Node, x_zero: Node | None, scale: Node, zero: Node | None = None
    ) -> Node:
        return _codes(apply(call, _real(x, x_scale, x_zero)), scale, zero, x.dtype)


def _global_average(call: OnnxCall, x: Node) -> Node:
    return mean(x, tuple(range(1, x.rank - 1) if call["channels_last"] else range(2, x.rank)))


def _in_layout(call: OnnxCall, x: Node, apply: Callable[[Node], Node]) -> Node:
    """`apply` takes and gives channels first."""
    return channels_last(apply(channels_first(x))) if call["channels_last"] else apply(x)


_binary("Add", elementwise.add)
_binary("Mul", elementwise.mul)
_unary("Sigmoid", lambda call, x: elementwise.sigmoid(x))
_unary("LeakyRelu", leaky_relu, alpha=0.01)
_unary("GlobalAveragePool", _global_average, channels_last=0)


@extension(
    "com.microsoft.QLinearAveragePool",
    auto_pad="NOTSET",
    ceil_mode=0,
    channels_last=0,
    count_include_pad=0,
    kernel_shape=tuple,
    pads=tuple,
    strides=tuple,
)
def qlinear_average_pool(
    call: OnnxCall, x: Node, x_scale: Node, x_zero: Node | None, scale: Node, zero: Node | None = None
) -> Node:
    """Unlike AveragePool, `count_include_pad` counts the part of a window that overhangs the padding."""

    def average(image: Node) -> Node:
        windows, _ = read_windows(call, image, call["kernel_shape"])
        if not call["count_include_pad"]:
            return channels_first(average_pool(channels_last(image), windows, None))
        sums = pool(channels_last(image), combiner="sum", windows=windows)
        return channels_first(div(sums, scalar(math.prod(call["kernel_shape"]), float32)))

    # The zero point goes in before rounding, which decides the ties that small windows often give.
    steps = plus(
        div(_in_layout(call, _real(x, x_scale, x_zero), average), single(scale)), zero and single(zero)
    )
    return quantization.saturate(steps, None, x.dtype)


@extension("com.microsoft.QLinearSoftmax", axis=-1, opset=int)
def qlinear_softmax(
    call: OnnxCall, x: Node, x_scale: Node, x_zero: Node | None, scale: Node, zero: Node | None = None
) -> Node:
    """As in ONNX Runtime, a probability of 1 is a whole number of steps."""
    shares = softmax(replace(call, version=call["opset"]), _real(x, x_scale, x_zero))
    steps = settle(elementwise.floor(settle(div(scalar(1, float32), single(scale)))))
    return quantization.saturate(mul(shares, steps), zero and single(zero), x.dtype)


@extension("com.microsoft.QLinearWhere")
def qlinear_where(
    call: OnnxCall,
    condition: Node,
    a: Node,
    a_scale: Node,
    a_zero: Node | None,
    b: Node,
    b_scale: Node,
    b_zero: Node | None,
    scale: Node,
    zero: Node | None = None,
) -> Node:
    chosen = elementwise.where(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return _codes(chosen, scale, zero, a.dtype)


@extension("com.microsoft.QLinearConv", channels_last=0, **CONVOLUTION)
def qlinear_conv_in_layout(
    call: OnnxCall,
    x: Node,
    x_scale: Node,
    x_zero: Node,
    w: Node,
    w_scale: Node,
    w_zero: Node,
    scale: Node,
    zero: Node,
    bias: Node | None = None,
) -> Node:
    rest = x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias
    return _in_layout(call, x, lambda image: qlinear_conv(call, image, *rest))


@extension(
    "com.microsoft.NhwcMaxPool",
    auto_pad="NOTSET",
    ceil_mode=0,
    dilations=tuple,
    kernel_shape=tuple,
    pads=tuple,
    strides=tuple,
)
def channels_last_max_pool(call: OnnxCall, x: Node) -> Node:
    return channels_last(max_pool(call, channels_first(x))[0])


@extension("com.microsoft.QEmbedLayerNormalization", outputs=2, epsilon=1e-12)
def quantized_embed_layer_normalization(
    call: OnnxCall,
    ids: Node,
    segments: Node | None,
    word_table: Node,
    position_table: Node,
    segment_table: Node | None,
    gamma: Node,
    beta: Node,
    mask: Node | None,
    word_scale: Node,
    position_scale: Node,
    segment_scale: Node | None,
    gamma_scale: Node,
    beta_scale: Node,
    word_zero: Node,
    position_zero: Node,
    segment_zero: Node | None,
    gamma_zero: Node,
    beta_zero: Node,
) -> list[Node]:
    """The tables stay as bytes: only the rows that are looked up are dequantised."""
    require(ids.rank == 2, f"its ids must be a matrix, but are {ids}")
    places = iota(count=ids.shape[1], dtype=int64)
    rows = [
        _real(gather(word_table, ids, axis=0), word_scale, word_zero),
        _real(gather(position_table, places, axis=0), position_scale, position_zero),
    ]
    if segments is not None:
        if segment_table is None or segment_scale is None:
            raise ModelError("its segments need a table and its scale")
        rows.append(_real(gather(segment_table, segments, axis=0), segment_scale, segment_zero))
    gamma, beta = _real(gamma, gamma_scale, gamma_zero), _real(beta, beta_scale, beta_zero)
    return normalized_embeddings(call, ids, rows, gamma, beta, mask)


@extension(
    "com.microsoft.DynamicQuantizeLSTM",
    outputs=3,
    activation_alpha=list[float],
    activation_beta=list[float],
    activations=list[str],
    clip=float,
    direction="forward",
    hidden_size=int,
    input_forget=0,
)
def dynamic_quantize_lstm(
    call: OnnxCall,
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None,
    lengths: Node | None,
    h: Node | None,
    c: Node | None,
    peepholes: Node | None,
    w_scale: Node,
    w_zero: Node,
    r_scale: Node,
    r_zero: Node,
) -> list[Node]:
    """The inputs of all steps are quantised together, and the state anew at each step."""
    fits = all(each.rank == 3 and each.dtype in (int8, uint8) for each in (w, r))
    require(fits, f"its W and R must be bytes with three axes, but are {w} and {r}")

    def product(scale: Node, zero: Node, side: int, values: Node, weights: Node) -> Node:
        scale, zero = (settle(row(each, side)) for each in (scale, zero))
        return dynamic_quantize_matmul(call, values, weights, scale, zero)

    products = partial(product, w_scale, w_zero), partial(product, r_scale, r_zero)
    w, r = (transpose(each, order=(0, 2, 1)) for each in (w, r))
    return lstm(call, x, w, r, bias, lengths, h, c, peepholes, products=products)


@extension("com.microsoft.MatMulInteger16")
def matmul_integer16(call: OnnxCall, a: Node, b: Node) -> Node:
    require(a.dtype is int16 and b.dtype is int16, f"it needs int16, but has {a} and {b}")
    return matmul_integer(call, a, b)


@extension("com.microsoft.QLinearConcat", axis=int)
def qlinear_concat(call: OnnxCall, scale: Node, zero: Node, *triples: Node) -> Node:
    require(len(triples) % 3 == 0 and all(triples), "each part needs a scale and a zero point")
    parts = map(_real, triples[::3], triples[1::3], triples[2::3])
    return _codes(concat(call, *parts), scale, zero, zero.dtype)


@extension("com.microsoft.QGemm", alpha=1.0, transA=0, transB=0)
def quantized_gemm(
    call: OnnxCall,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    bias: Node | None = None,
    scale: Node | None = None,
    zero: Node | None = None,
) -> Node:
    a, b = (transpose(x, order=(1, 0)) if call[name] else x for x, name in ((a, "transA"), (b, "transB")))
    sums = cast(plus(matmul_integer(call, a, b, a_zero, b_zero), bias), dtype=float32)
    result = mul(sums, settle(scaled(settle(mul(a_scale, b_scale)), call["alpha"])))
    return _codes(result, scale, zero, zero.dtype if zero else a.dtype) if scale else result
