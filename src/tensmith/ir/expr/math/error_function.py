"""The error function and GELU.

The logarithm of a Gaussian's tail is nearly a parabola, so one polynomial covers it with no case split. Each
is a minimax fit, weighted by its effect on the final result.
"""

from tensmith.base.dtypes import float32, float64
from tensmith.ir.expr.math.exponential import exp2_factors, exp2_minus_one
from tensmith.ir.expr.math.floats import polynomial, with_sign_of
from tensmith.ir.expr.scalar import Expr, fma, larger, select, smaller

# log2(erfc(x)) / x, from 0 to where erf rounds to 1.
_ERF_END = {float32: 4.0, float64: 6.0}
# fmt: off
_ERF_TAIL = {
    float32: (
        -1.627907, -0.9184447, -0.14832157, 0.02785221, -0.0002651112, -0.0018281672, 0.00055735384,
        -5.9753846e-05,
    ),
    float64: (
        -1.6279070286111148, -0.9184481885266619, -0.14826952511720948, 0.027596515502276722,
        0.0003018057804891203, -0.002447120738253232, 0.0008514314603561512, -3.754353361960543e-05,
        -9.2514769402885e-05, 4.188025744584599e-05, -3.450948592064319e-06, -5.761509351393128e-06,
        4.019143966159112e-06, -1.5669176733207943e-06, 4.234877231507965e-07, -8.166506466284423e-08,
        1.0694909613281543e-08, -7.691256914907453e-10, -1.0334018675697435e-11, 8.384898575056915e-12,
        -7.75562862577154e-13, 2.5965919911952225e-14,
    ),
}
# fmt: on

# log2(Phi(-x)), from 0 to where Phi(x) rounds to 1.
_GELU_END = {float32: 6.0, float64: 8.5}
# fmt: off
_GELU_TAIL = {
    float32: (
        -1.0, -1.1511098, -0.45915416, -0.05269979, 0.007410148, -0.0004388911, -4.7577032e-05,
        7.662588e-06,
    ),
    float64: (
        -1.0, -1.151104099072179, -0.4592240942628679, -0.05242119333006174, 0.006899128869856356,
        5.335240698547544e-05, -0.00030589114247287034, 7.52600433295927e-05, -2.3538088509813325e-06,
        -4.077487168093892e-06, 1.2963243529614288e-06, -6.575122233027827e-08, -9.684390811781762e-08,
        4.784233088185388e-08, -1.3591586784703936e-08, 2.7527798246463398e-09, -4.1706961495507895e-10,
        4.7358614486515357e-11, -3.930642811019532e-12, 2.2564502172994045e-13, -8.012639157766519e-15,
        1.3257304072785262e-16,
    ),
}
# fmt: on


def erf(x: Expr) -> Expr:
    """Within 4 ulp in float32 and 5 ulp in float64, and never beyond 1."""
    distance = smaller(abs(x), _ERF_END[x.dtype])
    return with_sign_of(x, exp2_minus_one(distance, polynomial(distance, _ERF_TAIL[x.dtype])))


def gelu(x: Expr) -> Expr:
    """`x * Phi(x)`, within 3 ulp of `x`.

    As with `1 + erf`, the vanishing results for negative `x` have a small error only in absolute terms. They
    are exactly 0 below -6 in float32, and below -8.5 in float64.
    """
    distance = select(abs(x) < _GELU_END[x.dtype], abs(x), 0)
    fraction, scale = exp2_factors(polynomial(distance, _GELU_TAIL[x.dtype]))
    return fma(-(distance * scale), fraction, larger(x, 0))
