"""Pooling."""

from tensmith.base.dtypes import int64
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.operators.windows import read_windows
from tensmith.frontend.onnx.registry import converts
from tensmith.ir.expr.size import product
from tensmith.ir.graph.node import Node, require
from tensmith.ops.creation import iota, scalar
from tensmith.ops.elementwise import absolute, add, mul, power
from tensmith.ops.indexing import gather
from tensmith.ops.movement import channels_first, channels_last, reshaped, transpose
from tensmith.ops.pooling import average_pool, place_in_window
from tensmith.ops.precision import rounds_once
from tensmith.ops.reduction import mean, reduce, total
from tensmith.ops.windows import pool


@converts("MaxPool")
def max_pool(call: OnnxCall, x: Node) -> list[Node]:
    windows, _ = read_windows(call, x, call["kernel_shape"])
    image = channels_last(x)
    maxima = pool(image, combiner="max", windows=windows)
    if not call.wants(1):
        return [channels_first(maxima)]
    places = channels_first(place_in_window(image, maxima, windows=windows))
    return [channels_first(maxima), _offsets(x, places, column_major=call.flag("storage_order"))]


def _offsets(x: Node, places: Node, column_major: bool) -> Node:
    """Row-major places within each channel's image, as offsets into all of `x`."""
    space = x.shape[2:]
    area = product(space)
    if column_major:
        table = reshaped(iota(count=area, dtype=int64), space[::-1])
        table = transpose(table, order=tuple(reversed(range(len(space)))))
        places = gather(reshaped(table, (area,)), places, axis=0)
    images = reshaped(iota(count=product(x.shape[:2]), dtype=int64), (*x.shape[:2], *(1,) * len(space)))
    return add(places, mul(images, scalar(area, int64)))


@converts("AveragePool")
def average_pool_(call: OnnxCall, x: Node) -> Node:
    """With `ceil_mode` a window may overhang the padding, and the specification is silent on that part.

    PyTorch leaves it out of the divisor, but has no dilated windows. For those, ONNX's own test counts it.
    """
    windows, after = read_windows(call, x, call["kernel_shape"])
    if any(window.dilation > 1 for window in windows):
        after = tuple(window.reach - extent for window, extent in zip(windows, x.shape[2:]))
    return channels_first(
        average_pool(channels_last(x), windows, after if call["count_include_pad"] else None)
    )


@converts("LpPool")
@rounds_once
def lp_pool(call: OnnxCall, x: Node) -> Node:
    windows, _ = read_windows(call, x, call["kernel_shape"])
    return channels_first(_root(call, pool(_powers(call, channels_last(x)), combiner="sum", windows=windows)))


@converts("GlobalAveragePool")
def global_average_pool(call: OnnxCall, x: Node) -> Node:
    return mean(x, tuple(range(2, x.rank)))


@converts("GlobalMaxPool")
def global_max_pool(call: OnnxCall, x: Node) -> Node:
    return reduce(x, combiner="max", axes=tuple(range(2, x.rank)))


@converts("GlobalLpPool")
@rounds_once
def global_lp_pool(call: OnnxCall, x: Node) -> Node:
    return _root(call, total(_powers(call, x), tuple(range(2, x.rank))))


def _powers(call: OnnxCall, x: Node) -> Node:
    require(call["p"] > 0, f"p must be positive, but is {call['p']}")
    return power(absolute(x), scalar(call["p"], x.dtype))


def _root(call: OnnxCall, x: Node) -> Node:
    return power(x, scalar(1 / call["p"], x.dtype))
