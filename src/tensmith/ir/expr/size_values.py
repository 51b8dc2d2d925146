"""Spells out a symbolic size as integer arithmetic, on scalars or on vectors."""

from collections.abc import Callable

from tensmith.base.dtypes import int64, uint64
from tensmith.ir.expr.scalar import Expr, cast, expr, larger, select, smaller
from tensmith.ir.expr.size import Atom, Operation, Size, at_most, fold


def size_value(size: Size, value_of: Callable[[Atom], Expr]) -> Expr:
    return expr(fold(size, value_of))


def operation_value(atom: Operation, value_of: Callable[[Atom], Expr]) -> Expr:
    a, b = size_value(atom.left, value_of), size_value(atom.right, value_of)
    if atom.operator in ("min", "max"):
        return smaller(a, b) if atom.operator == "min" else larger(a, b)
    if not isinstance(atom.right, int):  # not `at_most`, whose proofs assume that no divisor is zero
        b = larger(b, 1)  # a divisor is zero only beside an empty tensor, where any result will do
    if at_most(0, atom.left):
        a, b = cast(a, uint64), cast(b, uint64)  # unsigned division is cheaper
        return cast(a / b if atom.operator == "//" else a % b, int64)
    remainder = a % b
    if atom.operator == "//":
        return a / b - cast(remainder < 0, int64)
    return select(remainder < 0, remainder + b, remainder)
