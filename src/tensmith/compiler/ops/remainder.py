"""Remainders: `truncated` has the dividend's sign, as in C, and `floored` the divisor's, as in Python."""

from tensmith.base.dtypes import float64
from tensmith.base.errors import UnsupportedError
from tensmith.compiler.ops.creation import scalar
from tensmith.compiler.ops.elementwise import (
    FLOATS,
    INTEGERS,
    absolute,
    div,
    elementwise,
    less,
    mul,
    neg,
    sub,
    where,
)
from tensmith.compiler.ops.precision import convert, rounds_once
from tensmith.ir.expr.formula import Fail, when
from tensmith.ir.expr.scalar import Expr, equal, not_equal, primitive, select
from tensmith.ir.graph.node import Node

_DIGIT_BITS = 24  # a quotient this long, times a float32, is exact in float64
_DIGITS = 12  # enough for the largest float32 over the smallest


def _with_sign_of_divisor(rest: Expr, b: Expr) -> Expr:
    if rest.dtype.is_float:
        rest = select(equal(rest, 0), select(b < 0, -abs(rest), abs(rest)), rest)
    return select(not_equal(rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _modulo(a: Expr, b: Expr) -> Expr:
    zero = equal(b, 0)
    traps = zero if a.dtype.kind == "uint" else zero | equal(b, -1)
    rest = _with_sign_of_divisor(a % select(traps, 1, b), b)
    return when(~zero, rest, Fail(a.dtype, "integer division by zero"))


modulo = elementwise("modulo", INTEGERS, _modulo)
_follow_divisor = elementwise("follow_divisor", FLOATS, _with_sign_of_divisor)
_take_multiple = elementwise(
    "take_multiple", FLOATS, lambda a, b: select(a < b, a, a - primitive("floor", a / b) * b)
)


@rounds_once
def truncated(a: Node, b: Node) -> Node:
    """For floats this is long division, since one rounded quotient is wrong when `a` dwarfs `b`."""
    if a.dtype.is_integer:
        return sub(a, mul(div(a, b), b))
    if a.dtype is float64:
        raise UnsupportedError("the remainder of float64 is not supported")
    rest, divisor = (absolute(convert(x, float64)) for x in (a, b))
    for digit in reversed(range(_DIGITS)):
        rest = _take_multiple(rest, mul(divisor, scalar(2.0 ** (_DIGIT_BITS * digit), float64)))
    rest = convert(rest, a.dtype)
    return where(less(a, scalar(0, a.dtype)), neg(rest), rest)


@rounds_once
def floored(a: Node, b: Node) -> Node:
    return modulo(a, b) if a.dtype.is_integer else _follow_divisor(truncated(a, b), b)
