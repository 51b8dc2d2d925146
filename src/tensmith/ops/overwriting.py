"""Lays one tensor over a part of another, as when a key-value cache takes new tokens."""

from tensmith.base.dtypes import int64
from tensmith.ir.expr.formula import Fail, Formula, Tensor, compute, lookup, when
from tensmith.ir.expr.scalar import Expr, expr, in_range
from tensmith.ir.expr.size import Size, maximum
from tensmith.ir.graph.node import Node, op, require, require_at_most, require_equal
from tensmith.ops.movement import replaced

_OVERRUN = "writing from {} overruns an axis of size {}"


@op
def overwrite(
    x: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int,
    start: Size = 0,
    wraps: bool = False,
) -> Formula:
    """`x` with `update` laid over it along `axis`, from the size `start` or from `starts`.

    Those are a scalar, or one for each position of the first axis, and must be `checked_starts`.
    """
    require(update.dtype is x.dtype and update.rank == x.rank, "the operands' types or ranks differ")
    extent, count = x.shape[axis], update.shape[axis]
    for a, b in zip(replaced(x.shape, axis, count), update.shape):
        require_equal(a, b, "sizes off the written axis")
    require_at_most(count, extent, "{} positions cannot be written to an axis of size {}", count, extent)
    for low, high in ((0, start), (start + count, extent)):
        require_at_most(low, high, _OVERRUN, start, extent)
    if starts is not None and starts.rank:
        require_equal(x.shape[0], starts.shape[0], "the batch size and the number of starts")

    def element(*i: Size) -> Expr:
        source = expr(i[axis] - start) if starts is None else i[axis] - starts[i[: starts.rank]]
        if wraps:
            source = (source + extent) % maximum(extent, 1)
        return when(in_range(source, count), update[replaced(i, axis, lookup(source, count))], x[i])

    return compute(x.dtype, x.shape, element)


@op
def checked_starts(starts: Tensor, *, count: Size, extent: Size, wraps: bool) -> Formula:
    require(starts.rank <= 1 and starts.dtype is int64, "the starts must be a vector of int64")

    def element(*i: Size) -> Expr:
        if wraps:
            period = maximum(extent, 1)
            return (starts[i] % period + period) % period
        failure = Fail(int64, _OVERRUN.format("{value}", "{limit}"), starts[i], extent)
        return when(in_range(starts[i], maximum(extent - count + 1, 0)), starts[i], failure)

    return compute(int64, starts.shape, element)


def overwrite_at(x: Node, update: Node, starts: Node, axis: int, wraps: bool = False) -> Node:
    """`overwrite` from starts that are data. With `wraps`, the axis is a ring."""
    require(update.rank == x.rank, f"the update {update} must have the rank of {x}")
    safe = checked_starts(starts, count=update.shape[axis], extent=x.shape[axis], wraps=wraps)
    return overwrite(x, update, safe, axis=axis, wraps=wraps)
