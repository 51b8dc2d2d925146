"""Arithmetic, comparisons and functions of single elements."""

from collections.abc import Callable
from typing import Any

from tensmith.base.dtypes import boolean, float32
from tensmith.ir.graph.node import Node, require
from tensmith.lang.declarations import as_dtype
from tensmith.lang.expressions import Expr
from tensmith.lang.operation import operator, tensor, tensors
from tensmith.ops import activation, arithmetic, transcendental
from tensmith.ops import elementwise as ops
from tensmith.ops import remainder as remainders
from tensmith.ops.bits import shift
from tensmith.ops.precision import as_float


def _unary(name: str, function: Callable[[Node], Node]) -> Callable[..., Expr]:
    def build(x: Node) -> Node:
        return function(x)

    return operator(build, name)


def _real(name: str, function: Callable[[Node], Node]) -> Callable[..., Expr]:
    """A function of floats, which takes a number or a size as one."""

    def build(x: Any) -> Node:
        return function(tensor(x, float32))

    return operator(build, name)


def _binary(name: str, function: Callable[[Node, Node], Node]) -> Callable[..., Expr]:
    def build(a: Node, b: Node) -> Node:
        require(a.dtype is b.dtype, f"the dtypes must be equal, but are {a.dtype} and {b.dtype}; use astype")
        return function(a, b)

    return operator(build, name)


def _bits(logical: Callable[..., Node], bitwise: Callable[..., Node]) -> Callable[..., Node]:
    return lambda *operands: (logical if operands[0].dtype is boolean else bitwise)(*operands)


def _divide(a: Node, b: Node) -> Node:
    return ops.div(as_float(a), as_float(b))


add, subtract, multiply = _binary("add", ops.add), _binary("subtract", ops.sub), _binary("multiply", ops.mul)
divide, floor_divide = _binary("divide", _divide), _binary("floor_divide", remainders.floor_divide)
remainder, fmod = _binary("remainder", remainders.floored), _binary("fmod", remainders.truncated)
power = _binary("power", lambda a, b: (ops.power if a.dtype.is_float else ops.integer_power)(a, b))
maximum, minimum = _binary("maximum", ops.maximum), _binary("minimum", ops.minimum)

equal = _binary("equal", ops.equal)
not_equal = _binary("not_equal", lambda a, b: ops.logical_not(ops.equal(a, b)))
less, less_equal = _binary("less", ops.less), _binary("less_equal", ops.less_equal)
greater = _binary("greater", lambda a, b: ops.less(b, a))
greater_equal = _binary("greater_equal", lambda a, b: ops.less_equal(b, a))
logical_and, logical_or = _binary("logical_and", ops.logical_and), _binary("logical_or", ops.logical_or)
logical_xor, logical_not = _binary("logical_xor", ops.logical_xor), _unary("logical_not", ops.logical_not)
bitwise_and = _binary("bitwise_and", _bits(ops.logical_and, ops.bitwise_and))
bitwise_or = _binary("bitwise_or", _bits(ops.logical_or, ops.bitwise_or))
bitwise_xor = _binary("bitwise_xor", _bits(ops.logical_xor, ops.bitwise_xor))
left_shift = _binary("left_shift", lambda a, b: shift(a, b, left=True))
right_shift = _binary("right_shift", lambda a, b: shift(a, b, left=False))
invert = _unary("invert", _bits(ops.logical_not, ops.bitwise_not))

negative, abs_, sign = (
    _unary("negative", ops.neg),
    _unary("abs", ops.absolute),
    _unary("sign", arithmetic.sign),
)
floor, ceil, round_ = _unary("floor", ops.floor), _unary("ceil", ops.ceil), _unary("round", ops.round_)
square, sqrt = _unary("square", lambda x: ops.mul(x, x)), _real("sqrt", ops.sqrt)
rsqrt = _real("rsqrt", arithmetic.rsqrt)
exp, expm1 = _real("exp", ops.exp), _real("expm1", transcendental.expm1)
log, log1p = _real("log", ops.log), _real("log1p", transcendental.log1p)
sin, cos = _real("sin", ops.sin), _real("cos", ops.cos)
tan = _real("tan", arithmetic.tan)
sinh, cosh = _real("sinh", transcendental.sinh), _real("cosh", transcendental.cosh)
tanh, arctanh = _real("tanh", ops.tanh), _real("arctanh", transcendental.atanh)
arcsinh, arccosh = _real("arcsinh", transcendental.asinh), _real("arccosh", transcendental.acosh)
erf, isnan = _real("erf", ops.erf), _unary("isnan", ops.is_nan)
isinf = _unary("isinf", lambda x: ops.equal(ops.absolute(x), tensor(float("inf"), x.dtype)))

relu = _unary("relu", activation.relu)
sigmoid, gelu = _real("sigmoid", ops.sigmoid), _real("gelu", ops.gelu)
silu = _real("silu", activation.silu)
softplus = _real("softplus", transcendental.softplus)


@operator
def astype(x: Any, dtype: Any) -> Node:
    return ops.cast(tensor(x), dtype=as_dtype(dtype))


@operator
def where(condition: Node, a: Any, b: Any) -> Node:
    return ops.where(condition, *tensors(a, b))


@operator
def clip(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    return activation.clip(x, min, max)
