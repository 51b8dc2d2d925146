"""The logarithm of the gamma function and its derivatives, in float64.

Each steps its argument up by a recurrence, to where Stirling's series is exact, and reflects a negative one.
Near a zero of the function the error is about 1e-14 in absolute terms.
"""

import functools
import math
import operator

from numpy.polynomial import Polynomial

from tensmith.base.dtypes import float64
from tensmith.ir.expr.math.floats import polynomial
from tensmith.ir.expr.scalar import Expr, cast, equal, expr, primitive, select
from tensmith.ops.elementwise import FLOATS, elementwise

HIGHEST_ORDER = 20  # of polygamma: beyond it the series needs more steps
_STEPS = 10
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # B2, B4 and so on


def _angle(x: Expr) -> Expr:
    """`pi * x`, less a whole number of half turns."""
    return (x - primitive("round", x)) * math.pi


def _log_gamma(x: Expr) -> Expr:
    x = cast(x, float64)
    size = abs(x)
    is_small, rising = size < _STEPS, size
    for k in range(1, _STEPS):
        rising *= size + k
    z = select(is_small, size + _STEPS, size)
    series = polynomial(1 / (z * z), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]) / z
    stirling = (z - 0.5) * (primitive("log", z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    # Gamma(x) * Gamma(-x) is -pi / (x * sin(pi * x)). One logarithm serves that and the recurrence.
    divisor = select(is_small, rising, 1)
    reflection = abs(primitive("sin", _angle(x))) / math.pi * (size / divisor)
    rest = primitive("log", select(x < 0, reflection, divisor))
    result = select(x < 0, -stirling, stirling) - rest
    return select(equal(x, 1) | equal(x, 2), 0, select(equal(size, math.inf), math.inf, result))


def _digamma(x: Expr) -> Expr:
    x = cast(x, float64)
    start, angle = select(x < 0, 1 - x, x), _angle(x)
    z, steps = start + _STEPS, expr(0, float64)
    for k in reversed(range(_STEPS)):
        steps += 1 / (start + k if k else start)  # adding 0 would lose the sign of a zero
    series = polynomial(1 / (z * z), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    result = primitive("log", z) - 0.5 / z - series - steps
    reflected = result - math.pi * primitive("cos", angle) / primitive("sin", angle)
    return select(x < 0, select(equal(angle, 0), math.nan, reflected), result)


def _polygamma(x: Expr, order: int) -> Expr:
    """For an order from 1 up. It is the sum of `1 / (x + k) ** (order + 1)`, times a constant."""
    x = cast(x, float64)
    start, angle = select(x < 0, 1 - x, abs(x)), _angle(x)
    inverse = 1 / (start + _STEPS)
    series = [b * math.comb(2 * k + order - 1, order) / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    total = (polynomial(inverse * inverse, [1 / order, *series]) + inverse / 2) * _power(inverse, order)
    for k in reversed(range(_STEPS)):
        total += _power(1 / (start + k), order + 1)
    total *= float(math.factorial(order))
    slopes = Polynomial([0, math.pi])  # of pi * cot(pi * x): each derivative is a polynomial in the cotangent
    for _ in range(order):
        slopes = slopes.deriv() * Polynomial([-math.pi, 0, -math.pi])
    poles = polynomial(primitive("cos", angle) / primitive("sin", angle), [*map(float, slopes.coef)])
    return select(x < 0, -total - poles, total if order % 2 else -total)


def _power(x: Expr, count: int) -> Expr:
    return functools.reduce(operator.mul, [x] * count)


log_gamma = elementwise("log_gamma", FLOATS, _log_gamma)
digamma = elementwise("digamma", FLOATS, _digamma)
polygamma = elementwise("polygamma", FLOATS, _polygamma)
