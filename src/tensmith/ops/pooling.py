"""Averages and the places of maxima over sliding windows. Images are channels-last."""

from dataclasses import replace

from tensmith.base.dtypes import int64
from tensmith.ir.expr.formula import Formula, Tensor, all_of, compute, reduce_over, sum_over, when
from tensmith.ir.expr.index import Shape, flatten
from tensmith.ir.expr.scalar import Expr, equal, expr, in_range, less, not_equal, select
from tensmith.ir.expr.size import Size, at_most, ceil_div, maximum, product
from tensmith.ir.graph.node import Node, op
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import div
from tensmith.ops.movement import expand, replaced
from tensmith.ops.precision import rounds_once
from tensmith.ops.windows import Window, over_window, pool


@rounds_once
def average_pool(x: Node, windows: tuple[Window, ...], counted_padding: Shape | None = None) -> Node:
    """With `counted_padding`, the amounts after each axis, padding counts as zeros.

    Even so, what a window covers beyond the padding never counts.
    """
    sums = pool(x, combiner="sum", windows=windows)
    space = x.shape[1:-1]
    if counted_padding is not None:
        space = tuple(w.before + extent + after for w, extent, after in zip(windows, space, counted_padding))
        windows = tuple(replace(window, before=0) for window in windows)
    if all(
        w.before == 0 and at_most(w.position(w.count - 1, w.size - 1) + 1, n) for w, n in zip(windows, space)
    ):
        return div(sums, scalar(product(window.size for window in windows), x.dtype))
    ones = expand(scalar(1, x.dtype), shape=(1, *space, 1))
    return div(sums, pool(ones, combiner="sum", windows=windows))


@op
def place_in_window(x: Tensor, chosen: Tensor, *, windows: tuple[Window, ...]) -> Formula:
    """Where each window first holds its `chosen` value or a NaN, as a row-major offset in the image."""
    space = x.shape[1:-1]

    def element(*i: Size) -> Expr:
        def candidate(*taps: Size) -> Expr:
            source = [window.position(step, tap) for window, step, tap in zip(windows, i[1:], taps)]
            value = over_window(x, windows, i[:-1], taps, i[-1], 0)
            found = all_of(map(in_range, source, space)) & (equal(value, chosen[i]) | not_equal(value, value))
            return select(found, expr(flatten(source, space)), product(space) - 1)

        return reduce_over("min", [window.size for window in windows], candidate)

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
