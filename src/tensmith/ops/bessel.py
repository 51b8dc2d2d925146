"""The modified Bessel functions of the first kind, in float64: a power series, then the asymptotic one."""

import math

from tensmith.base.dtypes import float64
from tensmith.ir.expr.math.floats import polynomial
from tensmith.ir.expr.scalar import Expr, cast, primitive, select
from tensmith.ops.elementwise import FLOATS, elementwise


def _bessel_i(x: Expr, order: int, scaled: bool) -> Expr:
    """Of order 0 or 1, and if `scaled` times `exp(-abs(x))`. The asymptotic series errs by `exp(-2 * x)`."""
    border, count = (18, 36) if x.dtype is float64 else (9, 19)
    x = cast(x, float64)
    size, asymptotic = abs(x), [1.0]
    for k in range(1, count):
        asymptotic.append(asymptotic[-1] * ((2 * k - 1) ** 2 - 4 * order**2) / (8 * k))
    near = polynomial(x * x / 4, [1 / math.factorial(k) / math.factorial(k + order) for k in range(count)])
    near = near * size / 2 if order else near
    far = polynomial(1 / size, asymptotic) / primitive("sqrt", size * (2 * math.pi))
    if scaled:
        near *= primitive("exp", -size)
    else:
        far *= primitive("exp", size)
    result = select(size < border, near, far)
    return select(x < 0, -result, result) if order else result


bessel_i = elementwise("bessel_i", FLOATS, _bessel_i)
