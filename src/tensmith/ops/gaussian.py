"""The tails of the normal distribution and their inverses, in float64, with no fitted tables."""

import math

from tensmith.base.dtypes import float64
from tensmith.ir.expr.math.compensated import split
from tensmith.ir.expr.scalar import Expr, equal, expr, primitive, select, smaller
from tensmith.ir.graph.node import Node
from tensmith.ops import elementwise as ops
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import FLOATS, elementwise
from tensmith.ops.precision import convert
from tensmith.ops.transcendental import log1p

_SLOPE = 2 / math.sqrt(math.pi)  # of erf at 0
_OVERFLOWS = 30.0  # exp(x * x) does, before this


def _scaled_tail(x: Expr, precise: bool) -> Expr:
    """`exp(x * x) * erfc(x)` from 0 up: the midpoint rule on its integral, and the term for the pole.

    With a step `h` the relative error is about `exp(-(pi / h) ** 2)`.
    """
    step, count = (0.5, 13) if precise else (0.68, 7)
    total, inverse = expr(0, x.dtype), 1 / x
    for k in reversed(range(count)):
        square = ((k + 0.5) * step) ** 2
        total += math.exp(-square) / (inverse * square + x)
    near, rate = smaller(x, math.pi / step), 2 * math.pi / step
    pole = 2 * primitive("exp", near * near) / (primitive("exp", near * rate) + 1)
    return total * (2 * step / math.pi) + select(x < math.pi / step, pole, 0)


def _gaussian(x: Expr, sign: int) -> Expr:
    """`exp(sign * x * x)`. The square's rounding error would grow with it, so it is taken in two parts."""
    high, low = split(smaller(abs(x), _OVERFLOWS))
    return primitive("exp", high * high * sign) * primitive("exp", (2 * high + low) * low * sign)


def _first_guess(logarithm: Expr) -> Expr:
    """Winitzki's approximation of erfinv(x), within 0.4%, from `log(1 - x * x)`."""
    shape = 0.147
    middle = logarithm / 2 + 2 / (math.pi * shape)
    root = primitive("sqrt", middle * middle - logarithm / shape)
    return primitive("sqrt", select(middle > 0, -logarithm / shape / (root + middle), root - middle))


def _refined(y: Expr, scaled_tail: Expr, central: Expr, tail: Expr) -> Expr:
    """A step of Halley's method: on erf near 0, and on the logarithm of erfc in the tail."""
    gap = (primitive("erf", y) - central) * primitive("exp", y * y) / _SLOPE
    miss = (primitive("log", scaled_tail) - y * y - primitive("log", tail)) * scaled_tail / -_SLOPE
    bend = _SLOPE / 2 / scaled_tail - y
    return y - select(central < 0.5, gap / (1 + y * gap), miss / (1 - miss * bend))


def _with_ends(y: Expr, central: Expr, tail: Expr) -> Expr:
    y = select(central < 1e-9, central / _SLOPE, y)
    return select(equal(tail, 0), math.inf, select(tail < 0, math.nan, y))


scaled_tail = elementwise("scaled_tail", FLOATS, _scaled_tail)
gaussian = elementwise("gaussian", FLOATS, _gaussian)
_guess = elementwise("guess_erfinv", FLOATS, _first_guess)
_refine = elementwise("refine_erfinv", FLOATS, _refined)
_finish = elementwise("finish_erfinv", FLOATS, _with_ends)


def _number(value: float) -> Node:
    return scalar(value, float64)


def _mirrored(x: Node, whole: Node, part: Node) -> Node:
    return ops.where(ops.less(x, _number(0)), ops.sub(whole, part), part)


def erfc(x: Node) -> Node:
    wide = convert(x, float64)
    tail = ops.mul(scaled_tail(ops.absolute(wide), precise=x.dtype is float64), gaussian(wide, sign=-1))
    return convert(_mirrored(wide, _number(2), tail), x.dtype)


def erfcx(x: Node) -> Node:
    """`exp(x * x) * erfc(x)`."""
    wide = convert(x, float64)
    tail = scaled_tail(ops.absolute(wide), precise=x.dtype is float64)
    return convert(_mirrored(wide, ops.mul(gaussian(wide, sign=1), _number(2)), tail), x.dtype)


def _inverse(signed: Node, tail: Node, precise: bool) -> Node:
    """Where erf is `signed`. `tail` is `1 - abs(signed)`, which the caller may know to more bits."""
    central = ops.absolute(signed)
    near = log1p(ops.neg(ops.mul(central, central)))
    far = ops.log(ops.mul(tail, ops.sub(_number(2), tail)))
    y = _guess(ops.where(ops.less(central, _number(0.5)), near, far))
    for _ in range(1 + precise):
        y = _refine(y, scaled_tail(y, precise=precise), central, tail)
    return _mirrored(signed, _number(0), _finish(y, central, tail))


def erfinv(x: Node) -> Node:
    wide = convert(x, float64)
    return convert(_inverse(wide, ops.sub(_number(1), ops.absolute(wide)), x.dtype is float64), x.dtype)


def normal_quantile(p: Node) -> Node:
    twice = ops.mul(convert(p, float64), _number(2))
    tail = ops.minimum(twice, ops.sub(_number(2), twice))
    y = _inverse(ops.sub(twice, _number(1)), tail, p.dtype is float64)
    return convert(ops.mul(y, _number(math.sqrt(2))), p.dtype)
