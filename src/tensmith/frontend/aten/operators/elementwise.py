"""Arithmetic, comparisons, logic and activations, with PyTorch's promotion of types."""

import math
from collections.abc import Callable
from typing import Any

import torch

from tensmith.base.dtypes import DType, boolean, float32, uint8
from tensmith.frontend.aten.call import AtenCall, converts, tensor
from tensmith.frontend.aten.tensors import dtype_of, part_dtype
from tensmith.ir.expr.scalar import Expr, bitcast, equal, select
from tensmith.ir.graph.node import Node
from tensmith.ops import bits, remainder, transcendental
from tensmith.ops import elementwise as ops
from tensmith.ops.activation import below_zero, clip, relu, silu, tanh_gelu
from tensmith.ops.arithmetic import reciprocal, rsqrt, tan
from tensmith.ops.creation import scalar
from tensmith.ops.precision import convert, widen


def _number(value: float, like: Node) -> Node:
    return scalar(value, like.dtype)


def scaled(x: Node, factor: Any) -> Node:
    return x if factor == 1 else ops.mul(x, tensor(factor, x.dtype))


def arithmetic(names: str, apply: Callable[..., Node]) -> None:
    """Operands become the result's type, and 16-bit floats round once. Bools count as 0 and 1."""

    def converter(call: AtenCall, *operands: Any, **options: Any) -> Node:
        wide = uint8 if call.dtype is boolean else call.dtype.arithmetic

        def operand(x: Any) -> Any:
            is_tensor = isinstance(x, Node) and x.rank > 0
            return x if x is None else tensor(convert(x, call.dtype) if is_tensor else x, wide)

        return convert(apply(*map(operand, operands), **options), call.dtype)

    converts(*names.split())(converter)


def _truncated(x: Node) -> Node:
    return ops.where(ops.less(x, _number(0, x)), ops.ceil(x), ops.floor(x))


def _whole(rounding: Callable[[Node], Node]) -> Callable[[Node], Node]:
    return lambda x: rounding(x) if x.dtype.is_float else x


def _round(x: Node, decimals: int = 0) -> Node:
    if decimals == 0 or not x.dtype.is_float:
        return _whole(ops.round_)(x)
    there, back = (ops.mul, ops.div) if decimals > 0 else (ops.div, ops.mul)
    power = _number(10.0 ** abs(decimals), x)
    return back(ops.round_(there(x, power)), power)


def _divide(a: Node, b: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return remainder.floor_divide(a, b)
    return ops.div(a, b) if rounding_mode is None else _whole(_truncated)(ops.div(a, b))


def _power(base: Node, exponent: Node) -> Node:
    if not base.dtype.is_float:
        return ops.integer_power(base, exponent)
    match (
        exponent.data.item()
        if exponent.is_constant and exponent.data is not None and not exponent.rank
        else None
    ):
        case 2:
            return ops.mul(base, base)
        case 3:
            return ops.mul(ops.mul(base, base), base)
        case 0.5:
            return ops.sqrt(base)
    return ops.power(base, exponent)


def _sign(x: Node) -> Node:
    """Unlike NumPy's and ONNX's, it gives 0 for NaN."""
    zero = _number(0, x)
    return ops.sub(convert(ops.less(zero, x), x.dtype), convert(ops.less(x, zero), x.dtype))


def _has_sign_bit(x: Expr) -> Expr:
    return bitcast(x, dtype_of(f"int{x.dtype.bits}")) < 0


_sign_bit = ops.elementwise("sign_bit", ops.FLOATS, _has_sign_bit, boolean)
_slope = ops.elementwise(
    "slope", ops.FLOATS, lambda y, x: select(equal(y, 0), 0, select(equal(abs(y), abs(x)), 1, abs(y / x)))
)


def _copy_sign(x: Node, source: Node) -> Node:
    return ops.where(_sign_bit(source), ops.neg(ops.absolute(x)), ops.absolute(x))


def atan2(y: Node, x: Node) -> Node:
    angle = transcendental.atan(_slope(y, x))
    angle = _copy_sign(ops.where(_sign_bit(x), ops.sub(_number(math.pi, x), angle), angle), y)
    return ops.where(ops.is_nan(x), x, angle)


def _passing_over_nan(choose: Callable[[Node, Node], Node]) -> Callable[[Node, Node], Node]:
    return lambda a, b: choose(ops.where(ops.equal(a, a), a, b), ops.where(ops.equal(b, b), b, a))


def _elu(x: Node, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Node:
    return scaled(below_zero(x, scaled(transcendental.expm1(scaled(x, input_scale)), alpha)), scale)


def _softplus(x: Node, beta: Any = 1, threshold: Any = 20) -> Node:
    steep = scaled(x, beta)
    smooth = ops.div(transcendental.softplus(steep), tensor(beta, x.dtype))
    return ops.where(ops.less(tensor(threshold, x.dtype), steep), x, smooth)


_ARITHMETIC: dict[str, Callable[..., Node]] = {
    **{name: getattr(ops, name) for name in ("cos", "erf", "exp", "log", "sigmoid", "sin", "sqrt", "tanh")},
    **{name: getattr(ops, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "mul", "neg")},
    **{name: getattr(transcendental, name) for name in ("acos", "acosh", "asin", "asinh", "atan", "atanh")},
    **{name: getattr(transcendental, name) for name in ("cosh", "expm1", "log1p", "sinh")},
    "_neg_view": ops.neg,
    "abs": ops.absolute,
    "add": lambda a, b, alpha=1: ops.add(a, scaled(b, alpha)),
    "angle": lambda x: ops.where(
        ops.is_nan(x), x, scaled(convert(ops.less(x, _number(0, x)), x.dtype), math.pi)
    ),
    "atan2": atan2,
    "bitwise_left_shift __lshift__": lambda x, distance: bits.shift(x, distance, left=True),
    "bitwise_right_shift __rshift__": lambda x, distance: bits.shift(x, distance, left=False),
    "ceil": _whole(ops.ceil),
    "clamp": clip,
    "copysign": _copy_sign,
    "div": _divide,
    "true_divide": _divide,  # which PyTorch makes of symbolic floats, after it has decomposed
    "elu": _elu,
    "exp2": lambda x: ops.power(_number(2, x), x),
    "floor": _whole(ops.floor),
    "fmax": _passing_over_nan(ops.maximum),
    "fmin": _passing_over_nan(ops.minimum),
    "fmod": remainder.truncated,
    "gelu": lambda x, approximate="none": ops.gelu(x) if approximate == "none" else tanh_gelu(x),
    "hardtanh": lambda x, low=-1, high=1: clip(x, tensor(low, x.dtype), tensor(high, x.dtype)),
    "leaky_relu": lambda x, slope=0.01: below_zero(x, scaled(x, slope)),
    "log10": ops.log10,
    "log2": ops.log2,
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "pow": _power,
    "reciprocal": reciprocal,
    "relu": relu,
    "remainder": remainder.floored,
    "round": _round,
    "rsqrt": rsqrt,
    "sign": _sign,
    "silu": silu,
    "softplus": _softplus,
    "sub": lambda a, b, alpha=1: ops.sub(a, scaled(b, alpha)),
    "tan": tan,
    "trunc": _whole(_truncated),
}
_COMPARISONS: dict[str, Callable[[Node, Node], Node]] = {
    "eq": ops.equal,
    "ne": lambda a, b: ops.logical_not(ops.equal(a, b)),
    "lt": ops.less,
    "le": ops.less_equal,
    "gt": lambda a, b: ops.less(b, a),
    "ge": lambda a, b: ops.less_equal(b, a),
}


def common_type(*examples: Any) -> DType:
    """What PyTorch promotes two operands to."""
    plain = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}
    return part_dtype(torch.result_type(*(plain.get(type(x), x) for x in examples)))


def _comparison(name: str, apply: Callable[[Node, Node], Node]) -> None:
    def converter(call: AtenCall, a: Node, b: Any) -> Node:
        dtype = common_type(call.operand(0), call.operand(1))
        return apply(*(tensor(tensor(x, dtype), uint8 if dtype is boolean else dtype) for x in (a, b)))

    converts(name)(converter)


def _logical(name: str) -> None:
    converts(name)(lambda call, *operands: getattr(ops, name)(*(convert(x, boolean) for x in operands)))


for _name, _apply in _ARITHMETIC.items():
    arithmetic(_name, _apply)
for _name, _apply in _COMPARISONS.items():
    _comparison(_name, _apply)
for _name in ("logical_and", "logical_or", "logical_xor", "logical_not"):
    _logical(_name)


@converts("bitwise_not")
def bitwise_not(call: AtenCall, x: Node) -> Node:
    return ops.logical_not(x) if x.dtype is boolean else ops.bitwise_not(x)


def _real(x: Node) -> Node:
    return widen(x) if x.dtype.is_float else convert(x, float32)


@converts("isnan")
def is_nan(call: AtenCall, x: Node) -> Node:
    return ops.is_nan(_real(x))


@converts("isinf")
def is_inf(call: AtenCall, x: Node) -> Node:
    return ops.equal(ops.absolute(_real(x)), _number(math.inf, _real(x)))


@converts("signbit")
def sign_bit(call: AtenCall, x: Node) -> Node:
    return _sign_bit(_real(x))


@converts("where")
def where(call: AtenCall, condition: Node, a: Any, b: Any) -> Node:
    return ops.where(convert(condition, boolean), tensor(a, call.dtype), tensor(b, call.dtype))


@converts("_to_copy", "prims.convert_element_type.default")
def to_type(call: AtenCall, x: Node, dtype: object = None) -> Node:
    return convert(x, call.dtype)
