"""Symbolic sizes as users hold them, in shapes and in arithmetic."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

from tensmith.ir.expr import size as algebra
from tensmith.ir.expr.index import Shape
from tensmith.ir.expr.size import Atom, Poly, at_most, atom_of, substitute, symbol
from tensmith.ir.graph.types import FRESH_PREFIX
from tensmith.lang.expressions import Arithmetic, Expr, implements


def _exact(function: Callable[[Any, Any], Any], reflected: bool = False) -> Callable[[Size, Any], Any]:
    """An operator that keeps a size a size where it can, and otherwise computes a tensor."""
    fallback = getattr(Arithmetic, f"__{'r' * reflected}{function.__name__}__")

    def method(self: Size, other: Any) -> Any:
        if not isinstance(other, Size | Integral):
            return fallback(self, other)
        sides = [(s.value, s.form) if isinstance(s, Size) else (int(s), int(s)) for s in (self, other)]
        left, right = sides[::-1] if reflected else sides
        divides = function in (operator.floordiv, operator.mod)
        if divides and (right[0] == 0 if isinstance(right[0], int) else not at_most(1, right[0])):
            return fallback(self, other)  # the algebra takes divisors to be positive
        value, form = map(function, left, right)
        axes = {**self.axes, **(other.axes if isinstance(other, Size) else {})}
        return value if isinstance(value, int) else Size(value, form, axes)

    return method


class Size(Arithmetic):
    """A size that is known only as the program runs. Use it in shapes, or as a number.

    It remembers the tensors that it was read from, so it means the same wherever it is used.
    """

    __slots__ = ("axes", "form", "value")

    def __init__(self, value: Poly, form: algebra.Size, axes: Mapping[Atom, tuple[Expr, int]]) -> None:
        self.value, self.form, self.axes = value, form, axes  # `form` has a symbol for each of `axes`

    def given(self, shape: Callable[[Expr], Shape]) -> algebra.Size:
        """What it is, if its tensors have these shapes."""
        return substitute(
            self.form, {atom: shape(tensor)[axis] for atom, (tensor, axis) in self.axes.items()}
        )

    __add__, __radd__ = _exact(operator.add), _exact(operator.add, True)
    __sub__, __rsub__ = _exact(operator.sub), _exact(operator.sub, True)
    __mul__, __rmul__ = _exact(operator.mul), _exact(operator.mul, True)
    __floordiv__, __rfloordiv__ = _exact(operator.floordiv), _exact(operator.floordiv, True)
    __mod__, __rmod__ = _exact(operator.mod), _exact(operator.mod, True)

    def __neg__(self) -> Any:
        return self * -1

    def __eq__(self, other: object) -> Any:
        """A Python bool where that is certain, and otherwise an expression. A string is taken as its name."""
        if isinstance(other, str) or other is None:
            return other == str(self)
        return (isinstance(other, Size) and other.value == self.value) or (self <= other) & (self >= other)

    def __ne__(self, other: object) -> Any:
        same = self == other
        return not same if isinstance(same, bool) else ~same

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return str(self.value)


@implements
def shape_of(tensor: Expr, shape: Shape) -> tuple[int | Size, ...]:
    def size(axis: int, value: Poly) -> Size:
        form = symbol(f"{FRESH_PREFIX}{tensor.serial}.{axis}")
        return Size(value, form, {atom_of(form): (tensor, axis)})

    return tuple(value if isinstance(value, int) else size(axis, value) for axis, value in enumerate(shape))
