"""Reductions over axes."""

from tensmith.ir.expr.formula import Combiner, Formula, Tensor, compute, reduce_over
from tensmith.ir.expr.scalar import Expr
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import op, require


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
