"""Operators whose indices come from data. Each index is checked before it is used."""

from collections.abc import Callable

from tensmith.base.dtypes import int64
from tensmith.base.errors import UnsupportedError
from tensmith.ir.expr.formula import Fail, Formula, Tensor, compute, lookup, when
from tensmith.ir.expr.index import Index
from tensmith.ir.expr.scalar import Expr, cast, expr, in_range, select
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import Node, op, require, require_at_most, require_equal
from tensmith.ops.broadcasting import broadcast_index
from tensmith.ops.creation import iota, scalar
from tensmith.ops.elementwise import less_equal, sub, where
from tensmith.ops.movement import replaced, reshaped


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
def guarded(x: Tensor, holds: Tensor, *, message: str) -> Formula:
    """`x`, but an error where `holds`, which broadcasts to it, is false."""

    def element(*i: Size) -> Expr:
        return when(holds[broadcast_index(i, x.shape, holds.shape)], x[i], Fail(x.dtype.arithmetic, message))

    return compute(x.dtype, x.shape, element)


def triangle(x: Node, offset: Node, upper: bool) -> Node:
    """`x` with zeros below a diagonal, if `upper`, or else above it."""
    rows, columns = (iota(count=count, dtype=int64) for count in x.shape[-2:])
    diagonals = sub(columns, reshaped(rows, (x.shape[-2], 1)))
    kept = less_equal(offset, diagonals) if upper else less_equal(diagonals, offset)
    return where(kept, x, scalar(0, x.dtype))
