"""The layout of float32 and float64, and the steps that every math function is made of."""

from collections.abc import Sequence

from tensmith.base.dtypes import float32, float64, uint32, uint64
from tensmith.ir.expr.scalar import Expr, bitcast, expr, fma, larger, smaller

FRACTION_BITS = {float32: 23, float64: 52}
EXPONENT_BIAS = {float32: 127, float64: 1023}


def to_bits(x: Expr) -> Expr:
    return bitcast(x, uint32 if x.dtype is float32 else uint64)


def from_bits(bits: Expr) -> Expr:
    return bitcast(bits, float32 if bits.dtype.bits == 32 else float64)


def sign_bit(x: Expr) -> Expr:
    return to_bits(x) & (1 << x.dtype.bits - 1)


def with_sign_of(source: Expr, x: Expr) -> Expr:
    return from_bits(to_bits(abs(x)) | sign_bit(source))


def clamp(x: Expr, low: float, high: float) -> Expr:
    """Keeps NaN."""
    return smaller(larger(x, low), high)


def integer_shift(x: Expr) -> float:
    """Adding this rounds a small `x` to an integer, and leaves that integer in the sum's lowest bits."""
    return 1.5 * 2.0 ** FRACTION_BITS[x.dtype]


def power_of_two(biased_exponent: Expr) -> Expr:
    """The float whose exponent field is the low bits given: zero for 0, and infinity for all ones."""
    return from_bits(
        biased_exponent << FRACTION_BITS[float32 if biased_exponent.dtype.bits == 32 else float64]
    )


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule. The constant term comes first."""
    total = expr(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total
