"""Reads the conditions that an exported program puts on its inputs, which it keeps as Python source."""

import ast
import operator
import re
import warnings
from collections.abc import Mapping
from functools import reduce
from typing import Any

import sympy
from torch.utils._sympy import functions

_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.FloorDiv: functions.FloorDiv,
    ast.Mod: functions.PythonMod,
    ast.USub: operator.neg,
    ast.Not: sympy.Not,
    ast.And: sympy.And,
    ast.Or: sympy.Or,
    ast.Eq: sympy.Eq,
    ast.NotEq: sympy.Ne,
    ast.Lt: sympy.Lt,
    ast.LtE: sympy.Le,
    ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge,
}
_FUNCTIONS = {"min": functions.Min, "max": functions.Max}


def guard_expression(guard: str, inputs: Mapping[str, Any]) -> Any:
    """For text such as `L['x'].size()[0] % 2 == 0`. It warns and gives None if it cannot be read."""
    if ".stride()" in guard or ".storage_offset()" in guard:  # Tensmith's tensors have no layout
        return None
    try:
        return _expression(ast.parse(guard, mode="eval").body, inputs)
    except (LookupError, SyntaxError, TypeError):
        warnings.warn(f"the exported program assumes {guard}, which will not be checked", stacklevel=2)
        return None


def _expression(tree: ast.expr, inputs: Mapping[str, Any]) -> Any:
    def part(child: ast.expr) -> Any:
        return _expression(child, inputs)

    match tree:
        case ast.Constant(int(value)):
            return sympy.Integer(value)
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](part(left), part(right))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](part(operand))
        case ast.BoolOp(op, values):
            return reduce(_OPERATORS[type(op)], map(part, values))
        case ast.Compare(left, ops, others):
            sides = [part(each) for each in (left, *others)]
            return sympy.And(*(_OPERATORS[type(op)](a, b) for op, a, b in zip(ops, sides, sides[1:])))
        case ast.Call(ast.Name(name), arguments):
            return _FUNCTIONS[name](*map(part, arguments))
        case ast.Subscript(ast.Call(ast.Attribute(source, "size")), ast.Constant(int(axis))):
            number = _input(source, inputs).shape[axis]
        case _:
            number = _input(tree, inputs)
    return number.node.expr if hasattr(number, "node") else sympy.Integer(number)


def _input(source: ast.expr, inputs: Mapping[str, Any]) -> Any:
    """`L['xs'][0]` is the placeholder `xs_0`, and `L['kwargs']['x']` is `x`."""
    _, *path = re.findall(r"\w+", ast.unparse(source).lower())
    return inputs[name if (name := "_".join(path)) in inputs else "_".join(path[1:])]
