"""Arithmetic, comparisons, logic and casts."""

import functools
from collections.abc import Callable

import numpy as np

from tensmith.base.dtypes import DType, boolean, float64, int64
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.protos import TensorProto
from tensmith.frontend.onnx.registry import converts
from tensmith.frontend.onnx.string_requests import to_numbers, to_strings
from tensmith.frontend.onnx.strings import Strings
from tensmith.frontend.onnx.tensors import dtype_of
from tensmith.ir.graph.node import Node
from tensmith.ops import arithmetic, bits, remainder, transcendental
from tensmith.ops import elementwise as ops
from tensmith.ops.creation import scalar
from tensmith.ops.movement import expand
from tensmith.ops.precision import as_float, convert, rounds_once, widen

_DIRECT: dict[str, Callable[..., Node]] = {
    "Abs": ops.absolute,
    "Acos": transcendental.acos,
    "Acosh": transcendental.acosh,
    "Add": ops.add,
    "And": ops.logical_and,
    "Asin": transcendental.asin,
    "Asinh": transcendental.asinh,
    "Atan": transcendental.atan,
    "Atanh": transcendental.atanh,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseNot": ops.bitwise_not,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": transcendental.cosh,
    "Div": ops.div,
    "Equal": ops.equal,
    "Exp": ops.exp,
    "Expm1": transcendental.expm1,
    "Floor": ops.floor,
    "Greater": lambda a, b: ops.less(b, a),
    "GreaterOrEqual": lambda a, b: ops.less_equal(b, a),
    "Identity": lambda x: x,
    "IsNaN": ops.is_nan,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Log": ops.log,
    "Log1p": transcendental.log1p,
    "Max": lambda *operands: functools.reduce(ops.maximum, operands),
    "Min": lambda *operands: functools.reduce(ops.minimum, operands),
    "Mul": ops.mul,
    "Neg": ops.neg,
    "Not": ops.logical_not,
    "Or": ops.logical_or,
    "Reciprocal": arithmetic.reciprocal,
    "Round": ops.round_,
    "Sign": arithmetic.sign,
    "Sin": ops.sin,
    "Sinh": transcendental.sinh,
    "Sqrt": ops.sqrt,
    "Sub": ops.sub,
    "Sum": rounds_once(lambda *operands: functools.reduce(ops.add, operands)),
    "Tan": arithmetic.tan,
    "Tanh": ops.tanh,
    "Where": ops.where,
    "Xor": ops.logical_xor,
}


def _register(name: str, apply: Callable[..., Node]) -> None:
    converts(name)(lambda call, *operands: apply(*operands))


for _name, _apply in _DIRECT.items():
    _register(_name, _apply)


@converts("BitCast")
def bit_cast(call: OnnxCall, x: Node) -> Node:
    return bits.reinterpret(x, dtype_of(call["to"]))


@converts("BitShift")
def bit_shift(call: OnnxCall, x: Node, distance: Node) -> Node:
    return bits.shift(x, distance, left=call.choice("direction", "LEFT", "RIGHT") == "LEFT")


@converts("Cast")
def cast(call: OnnxCall, x: Node) -> Node | Strings:
    if call["to"] == TensorProto.STRING:
        return Strings(x if call.string_operands else to_strings(x))
    if call.string_operands:
        return to_numbers(x, dtype_of(call["to"]))
    return convert(x, dtype_of(call["to"]))


@converts("CastLike")
def cast_like(call: OnnxCall, x: Node, like: Node) -> Node | Strings:
    if 1 in call.string_operands:
        return Strings(x if 0 in call.string_operands else to_strings(x))
    return to_numbers(x, like.dtype) if call.string_operands else convert(x, like.dtype)


@converts("Erf")
def erf(call: OnnxCall, x: Node) -> Node:
    return convert(ops.erf(as_float(x)), x.dtype)


@converts("IsInf")
def is_inf(call: OnnxCall, x: Node) -> Node:
    ends = [end for end, name in ((-np.inf, "detect_negative"), (np.inf, "detect_positive")) if call[name]]
    if not ends:
        return expand(scalar(False, boolean), shape=x.shape)
    return ops.equal(ops.absolute(x) if len(ends) == 2 else x, scalar(ends[-1], x.dtype))


@converts("Mean")
@rounds_once
def mean(call: OnnxCall, *operands: Node) -> Node:
    total = functools.reduce(ops.add, operands)
    return ops.div(total, scalar(len(operands), total.dtype))


@converts("Mod")
def mod(call: OnnxCall, a: Node, b: Node) -> Node:
    return remainder.truncated(a, b) if call.flag("fmod") else remainder.floored(a, b)


@converts("Pow")
def power(call: OnnxCall, base: Node, exponent: Node) -> Node:
    if base.dtype.is_integer and exponent.dtype.is_integer:
        return convert(ops.integer_power(convert(base, int64), convert(exponent, int64)), base.dtype)
    dtype = base.dtype.arithmetic
    if not (dtype.is_float and _holds(dtype, widen(exponent))):
        dtype = float64
    return convert(ops.power(convert(base, dtype), convert(exponent, dtype)), base.dtype)


def _holds(dtype: DType, x: Node) -> bool:
    """Whether converting `x` loses nothing. Rounding a large exponent could turn it from odd to even."""
    if x.is_constant and x.data is not None:
        with np.errstate(over="ignore"):
            return np.array_equal(x.data.astype(dtype.numpy), x.data)
    return x.dtype is dtype or x.dtype.bits < dtype.bits
