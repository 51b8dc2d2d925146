"""Conversions between element types, and the rule that a composition rounds to 16 bits only once."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

from tensmith.base.dtypes import DType, float64
from tensmith.ir.graph.node import Node
from tensmith.ops.creation import settle
from tensmith.ops.elementwise import cast

P = ParamSpec("P")


def convert(x: Node, dtype: DType) -> Node:
    return x if x.dtype is dtype else settle(cast(x, dtype=dtype))


def widen(x: Node) -> Node:
    """`x` in the type in which it is computed."""
    return convert(x, x.dtype.arithmetic)


def as_float(x: Node) -> Node:
    return x if x.dtype.is_float else convert(x, float64)


def rounds_once(compose: Callable[P, Node]) -> Callable[P, Node]:
    """Give `compose` its 16-bit float operands as float32, and its result the first operand's type."""

    @wraps(compose)
    def composed(*arguments: P.args, **options: P.kwargs) -> Node:
        first = next(argument for argument in arguments if isinstance(argument, Node))
        wide = [widen(argument) if isinstance(argument, Node) else argument for argument in arguments]
        return convert(compose(*wide, **options), first.dtype)  # type: ignore[arg-type]

    return composed
