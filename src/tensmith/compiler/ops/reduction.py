"""Reductions over axes."""

from tensmith.base.dtypes import int64
from tensmith.compiler.ops.creation import iota, scalar
from tensmith.compiler.ops.elementwise import div, equal, is_nan, logical_or, where
from tensmith.compiler.ops.movement import along
from tensmith.compiler.ops.precision import rounds_once
from tensmith.ir.expr.formula import Combiner, Formula, Tensor, compute, reduce_over
from tensmith.ir.expr.scalar import Expr
from tensmith.ir.expr.size import Size, product
from tensmith.ir.graph.node import Node, op, require


@op
def reduce(x: Tensor, *, combiner: Combiner, axes: tuple[int, ...]) -> Formula:
    """Combine along `axes`, which are sorted, and stay in the result with size 1."""
    require(list(axes) == sorted(set(axes) & set(range(x.rank))), f"{axes} are not distinct axes of it")

    def element(*i: Size) -> Expr:
        def term(*r: Size) -> Expr:
            reduced = dict(zip(axes, r))
            return x[[reduced.get(axis, position) for axis, position in enumerate(i)]]

        return reduce_over(combiner, [x.shape[axis] for axis in axes], term)

    return compute(x.dtype, [1 if axis in axes else extent for axis, extent in enumerate(x.shape)], element)


def total(x: Node, axes: tuple[int, ...]) -> Node:
    return reduce(x, combiner="sum", axes=axes)


@rounds_once
def mean(x: Node, axes: tuple[int, ...]) -> Node:
    return div(total(x, axes), scalar(product(x.shape[axis] for axis in axes), x.dtype))


def position_of_extreme(x: Node, combiner: Combiner, axis: int, last: bool = False) -> Node:
    """Where along `axis` the first, or the last, maximum or minimum is. A NaN counts as one."""
    found = equal(x, reduce(x, combiner=combiner, axes=(axis,)))
    if x.dtype.is_float:
        found = logical_or(found, is_nan(x))
    positions = along(iota(count=x.shape[axis], dtype=int64), axis, x.rank)
    candidates = where(found, positions, scalar(-1 if last else x.shape[axis], int64))
    return reduce(candidates, combiner="max" if last else "min", axes=(axis,))
