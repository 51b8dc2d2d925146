"""Fourier transforms, and the windows and filter banks that go with them."""

import math
from collections.abc import Sequence
from functools import partial

from tensmith.base.dtypes import float64, int64
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.registry import converts
from tensmith.frontend.onnx.tensors import dtype_of
from tensmith.ir.expr.scalar import Expr, equal, larger, primitive, select
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import Node, require
from tensmith.ops import fourier
from tensmith.ops.blocks import insist
from tensmith.ops.creation import iota, scalar
from tensmith.ops.elementwise import FLOATS, add, cos, div, elementwise, mul
from tensmith.ops.movement import concat, expand, inverse, reshaped, transpose
from tensmith.ops.precision import convert


def _size(call: OnnxCall, operand: Node, what: str) -> Size:
    (size,) = call.sizes(reshaped(operand, ()), what)
    insist(1, size, f"its {what} must be positive, but is {{}}", size)
    return size


def _signal(x: Node) -> Node:
    """With a fixed count of parts. If that is symbolic, a real signal is given imaginary zeros."""
    require(x.rank >= 2, f"{x} has no axis of real and imaginary parts")
    *outer, parts = x.shape
    if isinstance(parts, int):
        require(parts in (1, 2), f"the last axis of {x} must hold 1 or 2 parts")
        return x
    return concat(x, expand(scalar(0, x.dtype), shape=(*outer, 2 - parts)), axis=len(outer))


@converts("DFT", fixed=("dft_length", "axis"))
def dft(call: OnnxCall, x: Node, length: Node | None = None, axis: Node | None = None) -> Node:
    x = _signal(x)
    return call.with_axis(axis or scalar(call.get("axis", -2), int64), x.rank, partial(_dft, call, x, length))


def _dft(call: OnnxCall, x: Node, length: Node | None, chosen: int) -> Node:
    backward, onesided = call.flag("inverse"), call.flag("onesided")
    require(chosen < x.rank - 1, "it cannot transform the axis of real and imaginary parts")
    extent = x.shape[chosen]
    count = (
        _size(call, length, "dft_length") if length else 2 * extent - 2 if backward and onesided else extent
    )
    order = (*range(chosen), *range(chosen + 1, x.rank - 1), chosen, x.rank - 1)
    result = fourier.dft(transpose(x, order=order), count, inverse=backward, onesided=onesided)
    return transpose(result, order=inverse(order))


@converts("STFT", fixed=("frame_step", "frame_length"))
def stft(call: OnnxCall, x: Node, step: Node, window: Node | None = None, length: Node | None = None) -> Node:
    x = _signal(reshaped(x, (*x.shape, 1)) if x.rank == 2 else x)  # PyTorch exports it with two axes
    require(x.rank == 3, f"its signal must have three axes, but is {x}")
    count = _size(call, length, "frame_length") if length else window.size if window else x.shape[1]
    frames = fourier.frames(convert(x, float64), length=count, step=_size(call, step, "frame_step"))
    if window is not None:
        frames = mul(frames, reshaped(convert(window, float64), (count, 1)))
    return convert(fourier.dft(frames, count, inverse=False, onesided=call.flag("onesided")), x.dtype)


def _cosine_window(call: OnnxCall, size: Node, coefficients: Sequence[float]) -> Node:
    count = _size(call, size, "size")
    turns = div(iota(count=count, dtype=float64), scalar(count - (not call["periodic"]), float64))
    result = scalar(coefficients[0], float64)
    for order, coefficient in enumerate(coefficients[1:], 1):
        wave = cos(mul(turns, scalar(2 * math.pi * order, float64)))
        result = add(result, mul(wave, scalar(coefficient, float64)))
    return convert(result, dtype_of(call["output_datatype"]))


@converts("HannWindow", fixed=("size",))
def hann_window(call: OnnxCall, size: Node) -> Node:
    return _cosine_window(call, size, (0.5, -0.5))


@converts("HammingWindow", fixed=("size",))
def hamming_window(call: OnnxCall, size: Node) -> Node:
    return _cosine_window(call, size, (call.get("alpha", 25 / 46), -call.get("beta", 21 / 46)))


@converts("BlackmanWindow", fixed=("size",))
def blackman_window(call: OnnxCall, size: Node) -> Node:
    return _cosine_window(call, size, (0.42, -0.5, 0.08))


def _mel_weight(row: Expr, band: Expr, bands: Expr, length: Expr, rate: Expr, low: Expr, high: Expr) -> Expr:
    """A triangle between three frequency bins that are evenly spaced in `log(1 + hertz / 700)`."""
    start, end = (primitive("log", 1 + edge / 700) for edge in (low, high))
    left, peak, right = (
        primitive(
            "floor",
            (length + 1)
            * (primitive("exp", start + (band + j) * (end - start) / (bands + 2)) - 1)
            * 700
            / rate,
        )
        for j in range(3)
    )
    slope = select(row < peak, (row - left) / larger(peak - left, 1), (right - row) / larger(right - peak, 1))
    return select(equal(row, peak), 1, larger(slope, 0))


_mel_weights = elementwise("mel_weights", FLOATS, _mel_weight)


@converts("MelWeightMatrix", fixed=("num_mel_bins", "dft_length"))
def mel_weight_matrix(call: OnnxCall, bands: Node, length: Node, rate: Node, low: Node, high: Node) -> Node:
    count = _size(call, length, "dft_length") // 2 + 1
    rows = reshaped(iota(count=count, dtype=float64), (count, 1))
    columns = iota(count=_size(call, bands, "num_mel_bins"), dtype=float64)
    scalars = (convert(reshaped(each, ()), float64) for each in (bands, length, rate, low, high))
    return convert(_mel_weights(rows, columns, *scalars), dtype_of(call["output_datatype"]))
