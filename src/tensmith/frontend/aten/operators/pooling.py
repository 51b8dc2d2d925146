"""Pooling and its gradients, in one to three dimensions."""

from typing import Any

from tensmith.base.dtypes import int64
from tensmith.frontend.aten.call import AtenCall, converts
from tensmith.frontend.aten.operators.images import Sizes, each_axis, on_images, space_of, windows_of
from tensmith.frontend.aten.operators.resizing import transposed_map
from tensmith.ir.expr.size import Size, ceil_div, maximum, product
from tensmith.ir.graph.node import Node
from tensmith.ops import elementwise as ops
from tensmith.ops.creation import iota, scalar
from tensmith.ops.indexing import checked, gather_elements
from tensmith.ops.movement import along, expand, reshaped
from tensmith.ops.pooling import adaptive_mean, average_pool, place_in_window, window_counts
from tensmith.ops.precision import convert, rounds_once, widen
from tensmith.ops.reduction import mean, position_of_true, reduce
from tensmith.ops.scatter import scatter_elements
from tensmith.ops.window_gradients import max_pool_gradient, sum_pool_gradient
from tensmith.ops.windows import pool


@converts("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(
    call: AtenCall,
    x: Node,
    sizes: Sizes,
    strides: Sizes = (),
    pads: Sizes = 0,
    dilations: Sizes = 1,
    ceil: bool = False,
) -> list[Node]:
    windows = windows_of(space_of(call, call.shape), sizes, strides, dilations, pads)

    def maxima(image: Node) -> Node:
        return pool(image, combiner="max", windows=windows)

    def places(image: Node) -> Node:
        return place_in_window(image, maxima(image), windows=windows, last_nan=True)

    return [on_images(call, maxima, x), on_images(call, places, x)]


@converts("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
@rounds_once
def max_pool_backward(call: AtenCall, gradient: Node, x: Node, *settings: Any) -> Node:
    sizes, strides, pads, dilations, _, places = settings
    windows = windows_of(space_of(call, gradient.shape), sizes, strides, dilations, pads)
    space = space_of(call, x.shape)
    return on_images(call, lambda g, at: max_pool_gradient(g, at, windows, space), gradient, places)


@converts("avg_pool1d", "avg_pool2d", "avg_pool3d")
@rounds_once
def avg_pool(
    call: AtenCall,
    x: Node,
    sizes: Sizes,
    strides: Sizes = (),
    pads: Sizes = 0,
    ceil: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Node:
    windows = windows_of(space_of(call, call.shape), sizes, strides, 1, pads)
    if divisor is not None:
        sums = on_images(call, lambda image: pool(image, combiner="sum", windows=windows), x)
        return ops.div(sums, scalar(divisor, x.dtype))
    padding = tuple(window.before for window in windows) if counts_padding else None
    return on_images(call, lambda image: average_pool(image, windows, padding), x)


@converts("avg_pool2d_backward", "avg_pool3d_backward")
@rounds_once
def avg_pool_backward(call: AtenCall, gradient: Node, x: Node, *settings: Any) -> Node:
    sizes, strides, pads, _, counts_padding, divisor = settings
    windows = windows_of(space_of(call, gradient.shape), sizes, strides, 1, pads)
    space, padding = space_of(call, x.shape), tuple(w.before for w in windows) if counts_padding else None
    counts = window_counts(space, windows, padding, x.dtype) if divisor is None else scalar(divisor, x.dtype)
    return on_images(call, lambda g: sum_pool_gradient(ops.div(g, counts), windows, space), gradient)


def _space_axes(call: AtenCall, x: Node) -> tuple[int, ...]:
    return tuple(range(x.rank - len(space_of(call, x.shape)), x.rank))


@converts("adaptive_avg_pool1d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
@rounds_once
def adaptive_avg_pool(call: AtenCall, x: Node, sizes: Sizes) -> Node:
    axes = _space_axes(call, x)
    if all(call.shape[axis] == 1 for axis in axes):
        return mean(x, axes)
    for axis in axes:
        x = adaptive_mean(x, axis=axis, count=call.shape[axis])
    return x


@converts("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
@rounds_once
def adaptive_avg_pool_backward(call: AtenCall, gradient: Node, x: Node) -> Node:
    def forward(image: Node, axis: int, place: int) -> Node:
        return adaptive_mean(image, axis=axis, count=space_of(call, gradient.shape)[place])

    return transposed_map(call, gradient, forward)


def _maxima_in_boxes(call: AtenCall, x: Node, bounds: list[tuple[Node, Node, Size]]) -> list[Node]:
    """For each axis of space: the boxes' first positions, their last, and the most that one spans.

    The positions broadcast to the result. A shorter box repeats its last position, which changes nothing.
    """
    space, rank = space_of(call, x.shape), len(bounds)
    outer, boxes = x.shape[:-rank], product(space_of(call, call.shape))
    places = scalar(0, int64)
    for axis, (extent, (*ends, span)) in enumerate(zip(space, bounds)):
        first, last = (reshaped(end, (*end.shape, *(1,) * rank)) for end in ends)
        position = ops.minimum(ops.add(first, along(iota(count=span, dtype=int64), axis, rank)), last)
        places = ops.add(ops.mul(places, scalar(extent, int64)), position)
    taps, axis = product(span for *_, span in bounds), len(outer) + 1
    places = expand(places, shape=(*call.shape, *(span for *_, span in bounds)))
    pixels = reshaped(widen(x), (*outer, product(space)))
    values = gather_elements(pixels, reshaped(places, (*outer, boxes * taps)), axis=len(outer))
    values, places = (reshaped(each, (*outer, boxes, taps)) for each in (values, places))
    peak = reduce(values, combiner="max", axes=(axis,))
    first_peak = position_of_true(ops.equal(values, peak), axis=axis, last=False)
    last_nan = position_of_true(ops.is_nan(values), axis=axis, last=True)
    chosen = gather_elements(places, ops.where(ops.is_nan(peak), last_nan, first_peak), axis=axis)
    return [reshaped(convert(peak, x.dtype), call.shape), reshaped(chosen, call.shape)]


@converts("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(call: AtenCall, x: Node, sizes: Sizes) -> list[Node]:
    pairs = list(zip(space_of(call, x.shape), space_of(call, call.shape)))
    if all(count != 0 and extent % count == 0 and isinstance(extent, int) for extent, count in pairs):
        return max_pool(call, x, [extent // count for extent, count in pairs])
    bounds = []
    for axis, (extent, count) in enumerate(pairs):
        parts, steps = maximum(count, 1), along(iota(count=count, dtype=int64), axis, len(pairs))
        start = ops.mul(steps, scalar(extent, int64))
        first, last = (
            ops.div(ops.add(start, scalar(n, int64)), scalar(parts, int64)) for n in (0, extent - 1)
        )
        bounds.append((first, last, ceil_div(extent, parts) + 1))
    return _maxima_in_boxes(call, x, bounds)


@converts("fractional_max_pool2d", "fractional_max_pool3d")
def fractional_max_pool(call: AtenCall, x: Node, sizes: Sizes, counts: Sizes, samples: Node) -> list[Node]:
    """Each channel's `samples` shift its windows: in two dimensions the last axis's comes first."""
    space, bounds = space_of(call, x.shape), []
    rank = len(space)  # the windows are placed in the samples' own type, as in eager mode
    for axis, (extent, size, count) in enumerate(zip(space, each_axis(sizes, rank), each_axis(counts, rank))):
        which = expand(scalar(1 - axis if rank == 2 else axis, int64), shape=(*x.shape[:-rank], 1))
        shift = gather_elements(samples, reshaped(which, (*(1,) * (3 - which.rank), *which.shape)), axis=2)
        shift = reshaped(shift, (*x.shape[:-rank], *(1,) * rank))
        pitch = ops.div(scalar(extent - size, shift.dtype), scalar(maximum(count - 1, 1), shift.dtype))
        steps = along(iota(count=count, dtype=int64), axis, rank)
        ends = (ops.add(convert(steps, shift.dtype), shift), shift)
        first = ops.sub(*(convert(ops.mul(end, pitch), int64) for end in ends))
        first = ops.where(ops.equal(steps, scalar(count - 1, int64)), scalar(extent - size, int64), first)
        bounds.append((first, ops.add(first, scalar(size - 1, int64)), size))
    return _maxima_in_boxes(call, x, bounds)


@converts(*(f"{kind}_max_pool{rank}d_backward" for kind in ("adaptive", "fractional") for rank in (2, 3)))
@rounds_once
def scattered_backward(call: AtenCall, gradient: Node, x: Node, *settings: Any) -> Node:
    outer = x.shape[: _space_axes(call, x)[0]]
    places, rows, zeros = (
        reshaped(each, (*outer, product(each.shape[len(outer) :])))
        for each in (settings[-1], gradient, expand(scalar(0, x.dtype), shape=x.shape))
    )
    places = checked(places, extent=zeros.shape[-1], from_end=False)
    return reshaped(scatter_elements(zeros, places, rows, len(outer), "sum"), x.shape)
