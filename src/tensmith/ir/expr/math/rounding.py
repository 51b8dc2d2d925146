"""Exact rounding to an integer for SSE2, which has no instruction for it."""

from tensmith.ir.expr.math.floats import FRACTION_BITS, with_sign_of
from tensmith.ir.expr.scalar import Expr, select


def round_half_even(x: Expr) -> Expr:
    whole = 2.0 ** FRACTION_BITS[x.dtype]  # from here up, floats have no fraction
    return select(abs(x) < whole, with_sign_of(x, abs(x) + whole - whole), x)


def floor(x: Expr) -> Expr:
    nearest = round_half_even(x)
    return select(x < nearest, nearest - 1, nearest)


def ceil(x: Expr) -> Expr:
    return -floor(-x)
