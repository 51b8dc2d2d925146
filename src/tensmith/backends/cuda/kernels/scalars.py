"""A GPU loads vectors, but a thread computes with one scalar at a time."""

from collections.abc import Sequence

from tensmith.ir.expr.scalar import Expr, fma, shuffle


def lanes_of(value: Expr) -> list[Expr]:
    return [shuffle([at], value) for at in range(value.lanes)] if value.lanes > 1 else [value]


def dot(left: Sequence[Expr], right: Sequence[Expr]) -> Expr:
    total = left[0] * right[0]
    for x, y in zip(left[1:], right[1:], strict=True):
        total = fma(x, y, total)
    return total
