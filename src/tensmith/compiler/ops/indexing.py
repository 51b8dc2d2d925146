"""Operators whose indices come from data. Each index is checked before it is used."""

from collections.abc import Callable

from tensmith.base.dtypes import int64
from tensmith.ir.expr.formula import Fail, Formula, Tensor, compute, lookup, when
from tensmith.ir.expr.scalar import Expr, cast, in_range, select
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import op, require


def at_index(index: Expr, extent: Size, element: Callable[[Size], Expr]) -> Expr:
    """`element(position)`, where a negative `index` counts from the end and one out of range is an error."""
    index = cast(index, int64)
    position = select(index < 0, index + extent, index)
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
