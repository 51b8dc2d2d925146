"""Float64 sums and products that also give their rounding error, for about twice the precision."""

from tensmith.ir.expr.math.floats import from_bits, to_bits
from tensmith.ir.expr.scalar import Expr


def two_sum(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    total = a + b
    share_of_b = total - a
    return total, (a - (total - share_of_b)) + (b - share_of_b)


def split(x: Expr) -> tuple[Expr, Expr]:
    """The leading 26 bits of `x`, and the other 27."""
    high = from_bits(to_bits(x) >> 27 << 27)
    return high, x - high


def two_product(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Multiplies by halves, since `fma` is not fused on every CPU."""
    (a_high, a_low), (b_high, b_low) = split(a), split(b)
    product = a * b
    return product, (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low
