"""Functions built from the basic ones, in forms that neither cancel near 0 nor overflow early."""

import math

from tensmith.ir.expr.math.floats import polynomial
from tensmith.ir.expr.scalar import Expr, equal, expr, fma, larger, primitive, select, smaller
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


def _reduced_asin(x: Expr) -> Expr:
    """Taylor's series for `asin(x)` where `|x|` is up to a half, and beyond that for `acos(|x|) / 2`."""
    is_far = abs(x) > 0.5
    square = select(is_far, (1 - abs(x)) * 0.5, x * x)
    sine = select(is_far, primitive("sqrt", square), x)
    orders = range(1, 10 if x.dtype.bits == 32 else 24)
    series = polynomial(square, [math.comb(2 * n, n) / 4**n / (2 * n + 1) for n in orders])
    return fma(sine, square * series, sine)


def _asin(x: Expr) -> Expr:
    angle = _reduced_asin(x)
    far = math.pi / 2 - angle * 2
    return select(abs(x) > 0.5, select(x < 0, -far, far), angle)


def _acos(x: Expr) -> Expr:
    angle = _reduced_asin(x)
    return select(abs(x) > 0.5, select(x < 0, math.pi - angle * 2, angle * 2), math.pi / 2 - angle)


atan = elementwise("atan", FLOATS, _atan)
asin = elementwise("asin", FLOATS, _asin)
acos = elementwise("acos", FLOATS, _acos)
expm1 = elementwise("expm1", FLOATS, _expm1)
log1p = elementwise("log1p", FLOATS, _log1p)
cosh = elementwise("cosh", FLOATS, _cosh)
sinh = elementwise("sinh", FLOATS, lambda x: primitive("tanh", x) * _cosh(x))
asinh = elementwise("asinh", FLOATS, _asinh)
acosh = elementwise("acosh", FLOATS, _acosh)
atanh = elementwise("atanh", FLOATS, lambda x: (_log1p(x) - _log1p(-x)) * 0.5)
softplus = elementwise("softplus", FLOATS, _softplus)
