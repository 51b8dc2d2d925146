"""`x**y` as `exp(y * log|x|)`, with extra precision since the exponential magnifies the logarithm's error."""

import math

from tensmith.base.dtypes import float32, float64
from tensmith.ir.expr.math.compensated import two_product
from tensmith.ir.expr.math.exponential import exp_factors, exp_of_sum
from tensmith.ir.expr.math.floats import clamp, with_sign_of
from tensmith.ir.expr.math.logarithm import log_as_sum, wide_log
from tensmith.ir.expr.scalar import Expr, cast, equal, fma, not_equal, primitive, select


def power(x: Expr, y: Expr) -> Expr:
    """Within 0.501 ulp in float32 and 1.5 ulp in float64, with the special cases of C's `pow`."""
    # Every larger exponent is even and gives 0, 1 or infinity too, and this keeps (-1)**inf from being NaN.
    y = clamp(y, -(2.0**70), 2.0**70)
    magnitude = _float32_power(abs(x), y) if x.dtype is float32 else _float64_power(abs(x), y)
    whole = _is_whole(y)
    result = select(whole & ~_is_whole(y * 0.5), with_sign_of(x, magnitude), magnitude)
    result = select((x < 0) & not_equal(x, -math.inf) & ~whole, math.nan, result)
    return select(equal(x, 1) | equal(y, 0), 1, result)


def _is_whole(x: Expr) -> Expr:
    return equal(primitive("round", x), x)


def _float32_power(x: Expr, y: Expr) -> Expr:
    exponent = clamp(cast(y, float64) * wide_log(x), -200, 200)
    fraction, scale = exp_factors(exponent)
    return cast(fraction * scale, float32)


def _float64_power(x: Expr, y: Expr) -> Expr:
    logarithm, logarithm_error = log_as_sum(x)
    exponent, exponent_error = two_product(y, logarithm)
    return exp_of_sum(exponent, fma(y, logarithm_error, exponent_error))
