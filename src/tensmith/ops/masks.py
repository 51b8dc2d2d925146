"""The bounds that the compiler has found for attention's masks. `first` and `end` are an int64 a row."""

import math

from tensmith.ir.expr.formula import Formula, Tensor, compute
from tensmith.ir.expr.scalar import Expr, select
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import Op
from tensmith.ops.broadcasting import broadcast_index


def _mask_bounds(logits: Tensor, first: Tensor, end: Tensor) -> Formula:
    """Minus infinity outside the columns from `first` up to `end`."""

    def element(*i: Size) -> Expr:
        low, high = (edge[broadcast_index(i, logits.shape, edge.shape)] for edge in (first, end))
        return select((low <= i[-1]) & (high > i[-1]), logits[i], -math.inf)

    return compute(logits.dtype, logits.shape, element)


def _finite_bounds(logits: Tensor, first: Tensor, end: Tensor, limit: Tensor) -> Formula:
    """The logits as they are, with a promise about their softmax.

    It is exactly zero outside the columns from `first` up to `end`, in any row whose products of a query and
    a key are all smaller than `limit` in size.
    """
    return compute(logits.dtype, logits.shape, lambda *i: logits[i])


mask_bounds = Op("mask_bounds", _mask_bounds, elementwise=True, released_name="visible")
finite_mask_bounds = Op("finite_mask_bounds", _finite_bounds, elementwise=True, released_name="faint_outside")
