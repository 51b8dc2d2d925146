"""PyTorch's symbolic numbers, which are SymPy expressions, in Tensmith's algebra. Truth is 0 or 1."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeAlias

import torch

from tensmith.base.dtypes import float64, int64
from tensmith.base.errors import UnsupportedError
from tensmith.ir.expr.size import Size, at_most, ceil_div, maximum, minimum, product
from tensmith.ir.graph.node import Node
from tensmith.ops import elementwise as ops
from tensmith.ops.creation import scalar
from tensmith.ops.data_sizes import as_size
from tensmith.ops.precision import convert

Ratio: TypeAlias = tuple[Size, Size]

SYMBOLIC = (torch.SymInt, torch.SymBool, torch.SymFloat)
_EXACT_DENOMINATOR = 1024  # with a float this short, rounding cannot move a size across a whole number


def _positive(a: Size) -> Size:
    return minimum(maximum(a, 0), 1)


def _differ(a: Size, b: Size) -> Size:
    return minimum(maximum(a - b, b - a), 1)


def _divisor(b: Size) -> Size:
    if not at_most(0, b):
        raise UnsupportedError(f"dividing a size by {b}, which may be negative, is not supported")
    return b


_INTEGER: dict[str, Any] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: product(factors),
    "Abs": lambda a: maximum(a, -a),
    "Identity": lambda a: a,
    "Equality": lambda a, b: 1 - _differ(a, b),
    "Unequality": _differ,
    "StrictLessThan": lambda a, b: _positive(b - a),
    "LessThan": lambda a, b: _positive(b - a + 1),
    "StrictGreaterThan": lambda a, b: _positive(a - b),
    "GreaterThan": lambda a, b: _positive(a - b + 1),
    "Not": lambda a: 1 - a,
    "BooleanTrue": lambda: 1,
    "BooleanFalse": lambda: 0,
    **dict.fromkeys(("Min", "And"), lambda *items: reduce(minimum, items)),
    **dict.fromkeys(("Max", "Or"), lambda *items: reduce(maximum, items)),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: a // (b if isinstance(b, int) else _divisor(b))),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a % (b if isinstance(b, int) else _divisor(b))),
}
_ROUNDING: dict[str, Callable[[Size, Size], Size]] = {
    "FloorToInt": lambda a, b: a // b,
    "CeilToInt": ceil_div,
    "TruncToInt": lambda a, b: maximum(a, 0) // b - maximum(-a, 0) // b,
}
_REAL_ROUNDING: dict[str, Callable[[Node], Node]] = {
    "FloorToInt": ops.floor,
    "CeilToInt": ops.ceil,
    "TruncToInt": lambda x: x,
    "RoundToInt": ops.round_,
}
_REAL: dict[str, Callable[..., Node]] = {
    "Add": lambda *terms: reduce(ops.add, terms),
    "Mul": lambda *factors: reduce(ops.mul, factors),
    "ToFloat": lambda x: x,
    "OpaqueUnaryFn_sqrt": ops.sqrt,
    "OpaqueUnaryFn_log": ops.log,
    "OpaqueUnaryFn_exp": ops.exp,
    **dict.fromkeys(("Pow", "FloatPow"), ops.power),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), ops.div),
}


def size_of_data(value: Node, signed: bool = True) -> Size:
    """An integer scalar that only a run knows. A symbol is never negative, so a signed one takes two."""
    value, zero = convert(value, int64), scalar(0, int64)
    if not signed:
        return as_size(value)
    # The lowest int64 is its own negation. It then fails as a size, where a later `maximum` would give 0.
    return as_size(ops.maximum(value, zero)) - as_size(ops.neg(ops.minimum(value, zero)))


def may_be_negative(number: Any) -> bool:
    return not (isinstance(number, SYMBOLIC) and number.node.expr.is_nonnegative)


class Sizes:
    def __init__(self) -> None:
        self.known: dict[Any, Any] = {}  # by expression: a size, or a float64 scalar

    def bind(self, number: Any, value: Size | Node) -> None:
        """Note the value of one of PyTorch's symbols, if `number` is one that is new."""
        if isinstance(number, SYMBOLIC):
            for expression in (number.node._expr, number.node.expr):  # before and after its replacements
                if expression.is_Symbol:
                    self.known.setdefault(expression, value)

    def can_tell(self, number: Any) -> bool:
        return not isinstance(number, SYMBOLIC) or number.node.expr.free_symbols <= self.known.keys()

    def value(self, number: Any) -> Any:
        if not isinstance(number, SYMBOLIC):
            return number
        expression = number.node.expr
        return self.real(expression) if isinstance(number, torch.SymFloat) else self.integer(expression)

    def integer(self, expression: Any) -> Size:
        kind, arguments = type(expression).__name__, expression.args
        if expression.is_Integer:
            return int(expression)
        if expression in self.known and not isinstance(known := self.known[expression], Node):
            return known  # type: ignore[no-any-return]
        if kind in _INTEGER:
            size: Size = _INTEGER[kind](*map(self.integer, arguments))
            return size
        if kind in ("Pow", "PowByNatural") and arguments[1].is_Integer and arguments[1] >= 0:
            return product([self.integer(arguments[0])] * int(arguments[1]))
        if kind in _ROUNDING and (ratio := self._ratio(arguments[0])):
            return _ROUNDING[kind](*ratio)
        if kind in _REAL_ROUNDING:
            rounded = _REAL_ROUNDING[kind](self.real(arguments[0]))
            return self.known.setdefault(expression, size_of_data(rounded))  # type: ignore[no-any-return]
        raise UnsupportedError(f"the symbolic size {expression} is not supported")

    def _ratio(self, expression: Any) -> Ratio | None:
        kind, arguments = type(expression).__name__, expression.args
        if expression.is_Float:
            up, down = float(expression).as_integer_ratio()
            return (up, down) if down <= _EXACT_DENOMINATOR else None
        if kind == "ToFloat":
            return self.integer(arguments[0]), 1
        if kind == "IntTrueDiv":
            return self.integer(arguments[0]), _divisor(self.integer(arguments[1]))
        if kind == "Mul" and len(ratios := list(filter(None, map(self._ratio, arguments)))) == len(arguments):
            return product(up for up, _ in ratios), product(down for _, down in ratios)
        return None

    def real(self, expression: Any) -> Node:
        if isinstance(known := self.known.get(expression), Node):
            return known
        if expression.is_Number:
            return scalar(float(expression), float64)
        if (kind := type(expression).__name__) in _REAL:
            return _REAL[kind](*map(self.real, expression.args))
        return scalar(self.integer(expression), float64)
