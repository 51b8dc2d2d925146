"""Averages and the places of maxima over sliding windows. Images are channels-last."""

from dataclasses import replace

from tensmith.base.dtypes import DType, int64
from tensmith.ir.expr.formula import Formula, Tensor, all_of, compute, sum_over, when
from tensmith.ir.expr.index import Shape, flatten
from tensmith.ir.expr.scalar import Expr, equal, expr, in_range, less, not_equal, select
from tensmith.ir.expr.size import Size, at_most, ceil_div, maximum, product
from tensmith.ir.graph.node import Node, op
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import div
from tensmith.ops.movement import expand, replaced
from tensmith.ops.precision import rounds_once
from tensmith.ops.windows import Window, over_window, pool, reduce_windows


@rounds_once
def average_pool(x: Node, windows: tuple[Window, ...], counted_padding: Shape | None = None) -> Node:
    """With `counted_padding`, the amounts after each axis, padding counts as zeros.

    Even so, what a window covers beyond the padding never counts.
    """
    counts = window_counts(x.shape[1:-1], windows, counted_padding, x.dtype)
    return div(pool(x, combiner="sum", windows=windows), counts)


def window_counts(
    space: Shape, windows: tuple[Window, ...], counted_padding: Shape | None, dtype: DType
) -> Node:
    """What `average_pool` divides by."""
    if counted_padding is not None:
        space = tuple(w.before + extent + after for w, extent, after in zip(windows, space, counted_padding))
        windows = tuple(replace(window, before=0) for window in windows)
    if all(w.before == 0 and at_most(w.reach, n) for w, n in zip(windows, space)):
        return scalar(product(window.size for window in windows), dtype)
    return pool(expand(scalar(1, dtype), shape=(1, *space, 1)), combiner="sum", windows=windows)


@op
def place_in_window(
    x: Tensor, chosen: Tensor, *, windows: tuple[Window, ...], last_nan: bool = False
) -> Formula:
    """Where each window first holds its `chosen` value or a NaN, as a row-major offset in the image.

    With `last_nan`, the last of several NaNs is taken.
    """
    space = x.shape[1:-1]

    def element(*i: Size) -> Expr:
        def candidate(*taps: Size) -> Expr:
            source = [window.position(step, tap) for window, step, tap in zip(windows, i[1:], taps)]
            value = over_window(x, windows, i[:-1], taps, i[-1], 0)
            found = all_of(map(in_range, source, space)) & (equal(value, chosen[i]) | not_equal(value, value))
            offset = expr(flatten(source, space))
            rank = select(not_equal(value, value), -offset, offset) if last_nan else offset
            return select(found, rank, product(space) - 1)

        first = reduce_windows("min", space, windows, i[1:], candidate)
        return abs(first) if last_nan else first

    return compute(int64, chosen.shape, element)


@op
def adaptive_mean(x: Tensor, *, axis: int, count: Size) -> Formula:
    """The means of `count` stretches that cover `axis` evenly, and overlap where they must."""
    extent, parts = x.shape[axis], maximum(count, 1)

    def element(*i: Size) -> Expr:
        start, end = i[axis] * extent // parts, ceil_div((i[axis] + 1) * extent, parts)

        def term(tap: Size) -> Expr:
            return when(less(start + tap, end), x[replaced(i, axis, start + tap)], 0)

        return sum_over((ceil_div(extent, parts) + 1,), term) / expr(end - start, x.dtype.arithmetic)

    return compute(x.dtype, replaced(x.shape, axis, count), element)
