"""Functions built from the basic ones, in forms that neither cancel near 0 nor overflow early."""

import math

from tensmith.ir.expr.scalar import Expr, equal, expr, larger, primitive, select, smaller
from tensmith.ops.elementwise import FLOATS, elementwise

_HUGE = 2.0**28  # beyond this, x * x + 1 is x * x even in float64


def _expm1(x: Expr) -> Expr:
    return primitive("tanh", x * 0.5) * (primitive("exp", x) + 1)


def _log1p(x: Expr) -> Expr:
    # The quotient undoes the rounding of the sum.
    rounded = x + 1
    correction = select(x > _HUGE, 1, x / (rounded - 1))
    return select(equal(rounded, 1), x, primitive("log", rounded) * correction)


def _cosh(x: Expr) -> Expr:
    root = primitive("exp", abs(x) * 0.5)
    return root * 0.5 * root + 0.5 / root / root


def _asinh(x: Expr) -> Expr:
    size = abs(x)
    usual = _log1p(size + x * x / (primitive("sqrt", x * x + 1) + 1))
    result = select(size > _HUGE, primitive("log", size) + math.log(2), usual)
    return select(x < 0, -result, result)


def _acosh(x: Expr) -> Expr:
    usual = _log1p(x - 1 + primitive("sqrt", x - 1) * primitive("sqrt", x + 1))
    return select(x > _HUGE, primitive("log", x) + math.log(2), usual)


def _softplus(x: Expr) -> Expr:
    return larger(x, 0) + _log1p(primitive("exp_of_nonpositive", smaller(x, -x)))


def log_add_exp(a: Expr, b: Expr) -> Expr:
    """Equal infinities have no difference, so they are taken apart."""
    gap = select(equal(a, b), 0, -abs(a - b))
    return larger(a, b) + _log1p(primitive("exp", gap))


def _atan(x: Expr) -> Expr:
    """Taylor's series, once a reciprocal and two halvings of the angle bring its argument below 0.2."""
    size = abs(x)
    t = smaller(size, 1 / size)
    for _ in range(2):
        t /= primitive("sqrt", t * t + 1) + 1
    series = expr(0, x.dtype)
    for order in reversed(range(1, 6 if x.dtype.bits == 32 else 12)):
        series = (1 / (2 * order + 1) - series) * (t * t)
    angle = (t - t * series) * 4
    angle = select(size > 1, math.pi / 2 - angle, angle)
    return select(size < 1 / _HUGE, x, select(x < 0, -angle, angle))


atan = elementwise("atan", FLOATS, _atan)
asin = elementwise("asin", FLOATS, lambda x: _atan(x / primitive("sqrt", (1 - x) * (1 + x))))
acos = elementwise("acos", FLOATS, lambda x: _atan(primitive("sqrt", (1 - x) / (1 + x))) * 2)
expm1 = elementwise("expm1", FLOATS, _expm1)
log1p = elementwise("log1p", FLOATS, _log1p)
cosh = elementwise("cosh", FLOATS, _cosh)
sinh = elementwise("sinh", FLOATS, lambda x: primitive("tanh", x) * _cosh(x))
asinh = elementwise("asinh", FLOATS, _asinh)
acosh = elementwise("acosh", FLOATS, _acosh)
atanh = elementwise("atanh", FLOATS, lambda x: (_log1p(x) - _log1p(-x)) * 0.5)
softplus = elementwise("softplus", FLOATS, _softplus)
