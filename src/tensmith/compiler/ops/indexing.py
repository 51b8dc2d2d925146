"""Operators whose indices come from data. Each index is checked before it is used."""

from collections.abc import Callable

from tensmith.base.dtypes import int64
from tensmith.base.errors import UnsupportedError
from tensmith.compiler.ops.movement import replaced
from tensmith.ir.expr.formula import Fail, Formula, Tensor, compute, lookup, when
from tensmith.ir.expr.index import Index
from tensmith.ir.expr.scalar import Expr, cast, expr, in_range, select
from tensmith.ir.expr.size import Size, maximum
from tensmith.ir.graph.node import op, require, require_at_most, require_equal


def at_index(index: Expr, extent: Size, element: Callable[[Size], Expr], from_end: bool = True) -> Expr:
    """`element(position)`, where a negative `index` counts from the end and one out of range is an error."""
    index = cast(index, int64)
    position = select(index < 0, index + extent, index) if from_end else index
    value = element(lookup(position, extent))
    failure = Fail(value.dtype, "index {value} is out of range for an axis of size {limit}", index, extent)
    return when(in_range(position, extent), value, failure)


@op
def gather(x: Tensor, indices: Tensor, *, axis: int) -> Formula:
    require(indices.dtype.kind == "int", "the indices must be signed integers")
    end = axis + indices.rank

    def element(*i: Size) -> Expr:
        return at_index(indices[i[axis:end]], x.shape[axis], lambda at: x[*i[:axis], at, *i[end:]])

    return compute(x.dtype, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), element)


@op
def gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Formula:
    """Each element of `indices` replaces its own position along `axis`."""
    require(indices.dtype.kind == "int", "the indices must be signed integers")
    require(indices.rank == x.rank, "the data and the indices differ in rank")
    for wanted, held in zip(replaced(indices.shape, axis, 0), x.shape):
        require_at_most(wanted, held, "the indices have size {} where the data has only {}", wanted, held)

    def element(*i: Size) -> Expr:
        return at_index(indices[i], x.shape[axis], lambda at: x[replaced(i, axis, at)])

    return compute(x.dtype, indices.shape, element)


@op
def gather_nd(x: Tensor, indices: Tensor, *, batch_axes: int) -> Formula:
    """The last axis of `indices` holds positions along the axes of `x` that follow the shared batch axes."""
    require(indices.dtype.kind == "int", "the indices must be signed integers")
    require(0 <= batch_axes < min(x.rank, indices.rank), f"it cannot have {batch_axes} batch axes")
    *outer, depth = indices.shape
    if not isinstance(depth, int):
        raise UnsupportedError(f"the last size of the indices must be fixed, but is {depth}")
    end = batch_axes + depth
    require(batch_axes < end <= x.rank, f"it cannot index {depth} axes")
    for a, b in zip(x.shape[:batch_axes], outer):
        require_equal(a, b, "the batch sizes of the data and the indices")

    def element(*i: Size) -> Expr:
        def descend(found: Index) -> Expr:
            if len(found) == end:
                return x[*found, *i[len(outer) :]]
            index = indices[*i[: len(outer)], len(found) - batch_axes]
            return at_index(index, x.shape[len(found)], lambda at: descend((*found, at)))

        return descend(i[:batch_axes])

    return compute(x.dtype, (*outer, *x.shape[end:]), element)


@op
def checked(indices: Tensor, *, extent: Size, from_end: bool = True) -> Formula:
    """Indices into an axis, as positions that a routine can trust."""
    require(indices.dtype.kind == "int", "the indices must be signed integers")

    def element(*i: Size) -> Expr:
        return at_index(indices[i], extent, expr, from_end)

    return compute(int64, indices.shape, element)


@op
def overwrite(x: Tensor, update: Tensor, starts: Tensor, *, axis: int, wraps: bool) -> Formula:
    """`x` with `update` laid over it along `axis`, from a start for each position of the first axis."""
    require(update.dtype is x.dtype and update.rank == x.rank, "the operands' types or ranks differ")
    require(starts.rank == 1 and starts.dtype is int64, "the starts must be a vector of int64")
    extent, count = x.shape[axis], update.shape[axis]
    for a, b in zip((x.shape[0], *replaced(x.shape, axis, count)), (*starts.shape, *update.shape)):
        require_equal(a, b, "sizes off the written axis")
    require_at_most(count, extent, "{} positions cannot be written to an axis of size {}", count, extent)

    def element(*i: Size) -> Expr:
        start = starts[i[0]]
        source = i[axis] - start
        if wraps:
            period = maximum(extent, 1)
            source = (source % period + period) % period
        value = when(in_range(source, count), update[replaced(i, axis, lookup(source, count))], x[i])
        failure = Fail(value.dtype, "writing from {value} overruns an axis of size {limit}", start, extent)
        return value if wraps else when(in_range(start, extent - count + 1), value, failure)

    return compute(x.dtype, x.shape, element)
