"""The exponential, and the functions that are a ratio of exponentials.

All write `exp(x)` as `2**n * exp(r)` with `|r| <= log(2) / 2`, and build `2**n` from its bits. Inputs are
clamped where those bits spell exactly zero, so a masked attention score never makes a subnormal number, which
costs some CPUs a hundred cycles. Float32 coefficients are minimax fits of the relative error.
"""

import math

from tensmith.base.dtypes import float32, float64
from tensmith.ir.expr.math.compensated import two_sum
from tensmith.ir.expr.math.floats import (
    EXPONENT_BIAS,
    clamp,
    integer_shift,
    polynomial,
    power_of_two,
    to_bits,
    with_sign_of,
)
from tensmith.ir.expr.scalar import Expr, expr, fma, larger, select, smaller

_LOG_2 = math.log(2)
# The first part is short enough for its product with any exponent to be exact.
LOG_2_PARTS = {
    float32: (0.693145751953125, 1.4286068203094173e-06),
    float64: (0.6931471805592082, 7.371002565167799e-13),
}

_EXP = {
    float32: (1.0, 0.9999997, 0.49999148, 0.16667649, 0.041898157, 0.00828962),
    float64: tuple(1 / math.factorial(k) for k in range(14)),
}
_EXP2 = {
    float32: (1.0, 0.693147, 0.24022247, 0.055507112, 0.009671294, 0.0013269406),
    float64: tuple(_LOG_2**k / math.factorial(k) for k in range(14)),
}
# (2**r - 1) / r
_EXP2_SLOPE = {
    float32: (0.6931472, 0.24022649, 0.055503674, 0.009618307, 0.001338739, 0.00015383655),
    float64: _EXP2[float64][1:],
}


def exp(x: Expr) -> Expr:
    """Within 3 ulp in float32 and 1 ulp in float64, subnormal results included."""
    if x.dtype is float64:
        return exp_of_sum(x, expr(0, float64))
    exponent, r, _ = _reduce(_clamp_for_two_steps(x), 2 * EXPONENT_BIAS[float32])
    return _scale_in_two_steps(polynomial(r, _EXP[float32]), exponent)


def exp_of_sum(x: Expr, correction: Expr) -> Expr:
    """`exp(x + correction)` in float64, within 1 ulp. The correction is a few ulp of `x` at most."""
    exponent, r, r_error = _reduce(_clamp_for_two_steps(x), 2 * EXPONENT_BIAS[float64])
    r, r_error = two_sum(r, r_error + select(abs(x) < 750, correction, 0))
    linear = 1 + r
    rest = fma(r * r, polynomial(r, _EXP[float64][2:]), fma(r_error, linear, (1 - linear) + r))
    return _scale_in_two_steps(linear + rest, exponent)


def exp_of_nonpositive(x: Expr) -> Expr:
    """`exp(x)` for `x <= 0`, within 3 ulp. Results below the smallest normal number may be exactly 0."""
    fraction, scale = exp_factors(larger(x, -EXPONENT_BIAS[x.dtype] * _LOG_2))
    return fraction * scale


def sigmoid(x: Expr) -> Expr:
    """Within 4 ulp. Results below the smallest normal number may be exactly 0."""
    fraction, scale = exp_factors(-clamp(x, -(EXPONENT_BIAS[x.dtype] + 1) * _LOG_2, 40))
    return 1 / fma(fraction, scale, 1)


def tanh(x: Expr) -> Expr:
    """Within 4 ulp, and never beyond 1."""
    grown = exp2_minus_one(smaller(abs(x), 20), 2 / _LOG_2)
    return with_sign_of(x, grown / (grown + 2))


def exp2_factors(x: Expr) -> tuple[Expr, Expr]:
    """Two factors of `2**x`, which must be a normal number."""
    shift = integer_shift(x) + EXPONENT_BIAS[x.dtype]
    shifted = x + shift
    return polynomial(x - (shifted - shift), _EXP2[x.dtype]), power_of_two(to_bits(shifted))


def exp2_minus_one(a: Expr, b: Expr | float) -> Expr:
    """`2**(a * b) - 1`, with no cancellation near zero. The power must be a normal number."""
    shift = integer_shift(a) + EXPONENT_BIAS[a.dtype]
    shifted = fma(a, b, shift)
    r, scale = fma(a, b, -(shifted - shift)), power_of_two(to_bits(shifted))
    return fma(polynomial(r, _EXP2_SLOPE[a.dtype]), r * scale, scale - 1)


def _reduce(x: Expr, bias: int) -> tuple[Expr, Expr, Expr]:
    """Bits that end in `n + bias`, then `r`, then the rounding error of `r`."""
    shift = integer_shift(x) + bias
    shifted = fma(x, 1 / _LOG_2, shift)
    n = shifted - shift
    high, low = LOG_2_PARTS[x.dtype]
    exact = fma(n, -high, x)
    r = fma(n, -low, exact)
    return to_bits(shifted), r, fma(n, -low, exact - r)


def exp_factors(x: Expr) -> tuple[Expr, Expr]:
    """Two factors of `exp(x)`, for `n` within the range of the exponent field."""
    exponent, r, _ = _reduce(x, EXPONENT_BIAS[x.dtype])
    return polynomial(r, _EXP[x.dtype]), power_of_two(exponent)


def _clamp_for_two_steps(x: Expr) -> Expr:
    bias = EXPONENT_BIAS[x.dtype]
    return clamp(x, -2 * bias * _LOG_2, (bias + 2) * _LOG_2)


def _scale_in_two_steps(x: Expr, exponent: Expr) -> Expr:
    """No single power of two reaches both the subnormal numbers and the largest ones."""
    half = exponent >> 1
    return x * power_of_two(half) * power_of_two(exponent - half)
