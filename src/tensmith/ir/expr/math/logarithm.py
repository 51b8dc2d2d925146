"""The natural logarithm, from `log(2**n * m) = n * log(2) + 2 * atanh((m - 1) / (m + 1))`.

Both types carry extra precision to the last addition, because models floor ratios of logarithms to pick a
bucket, and one ulp can change it.
"""

import math

from tensmith.base.dtypes import float32, float64, int32, int64
from tensmith.ir.expr.math.compensated import two_product, two_sum
from tensmith.ir.expr.math.exponential import LOG_2_PARTS
from tensmith.ir.expr.math.floats import from_bits, polynomial
from tensmith.ir.expr.scalar import Expr, bitcast, cast, equal, expr, fma, select

_SERIES = tuple(2 / k for k in range(1, 29, 2))  # 2 * atanh(s) / s, in powers of s**2
_TWO_THIRDS_ERROR = 2.0**-53 / 3
# Each with its rounding error.
_LOG2_E = (1.4426950408889634, 2.0355273740931033e-17)
_LOG10_E = (0.4342944819032518, 1.098319650216765e-17)
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD


def log(x: Expr) -> Expr:
    """Within 0.501 ulp: correctly rounded in all but the rarest cases."""
    return cast(wide_log(x), float32) if x.dtype is float32 else log_as_sum(x)[0]


def log2(x: Expr) -> Expr:
    """Within 0.501 ulp, and so exact at powers of two."""
    return _scaled_log(x, *_LOG2_E)


def log10(x: Expr) -> Expr:
    """Within 0.501 ulp, and so exact at powers of ten."""
    return _scaled_log(x, *_LOG10_E)


def _scaled_log(x: Expr, factor: float, factor_error: float) -> Expr:
    if x.dtype is float32:
        return cast(wide_log(x) * factor, float32)
    logarithm, error = log_as_sum(x)
    result, rounding = two_product(logarithm, expr(factor, float64))
    return select(
        abs(logarithm) < math.inf, result + (rounding + error * factor + logarithm * factor_error), logarithm
    )


def wide_log(x: Expr) -> Expr:
    """The logarithm of a float32, as a float64 with about 50 good bits."""
    wide = cast(x, float64)
    n, m = _decompose(wide)
    s = (m - 1) / (m + 1)
    return _with_special_cases(wide, fma(n, math.log(2), s * polynomial(s * s, _SERIES[:9])))


def log_as_sum(x: Expr) -> tuple[Expr, Expr]:
    """The logarithm of a float64 and, if that is finite, its rounding error: about 64 good bits in all."""
    subnormal = x < 2.0**-1022
    n, m = _decompose(select(subnormal, x * 2.0**54, x))
    n = select(subnormal, n - 54, n)

    divisor, divisor_error = two_sum(m, expr(1, float64))
    s = (m - 1) / divisor
    back, back_error = two_product(s, divisor)
    s_error = (m - 1 - back - back_error - s * divisor_error) / divisor

    square, square_error = two_product(s, s)
    cube, cube_error = two_product(square, s)
    factor, factor_error = two_sum(expr(_SERIES[1], float64), square * polynomial(square, _SERIES[2:]))
    curve, curve_error = two_product(cube, factor)
    curve_error += cube * (factor_error + _TWO_THIRDS_ERROR) + fma(square_error, s, cube_error) * factor

    log_2, log_2_error = LOG_2_PARTS[float64]
    line, line_error = two_sum(n * log_2, 2 * s)
    total, total_error = two_sum(line, curve)
    errors = line_error + total_error + curve_error + s_error * 2 / (1 - square) + n * log_2_error
    result, error = two_sum(total, errors)
    return _with_special_cases(x, result), error


def _decompose(x: Expr) -> tuple[Expr, Expr]:
    """`n` and `m` for a normal float64, with `m` between the square roots of 1/2 and 2."""
    bits = bitcast(x, int64)
    n = (bits - _SQRT_HALF_BITS) >> 52
    # Only AVX-512 converts vectors of int64.
    return cast(cast(n, int32), float64), from_bits(bits - (n << 52))


def _with_special_cases(x: Expr, result: Expr) -> Expr:
    result = select(x < math.inf, result, x)
    return select(equal(x, 0), expr(-math.inf, x.dtype), select(x < 0, math.nan, result))
