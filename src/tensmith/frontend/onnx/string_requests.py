"""Nodes that ask the host for one of the operations in `runtime/text/operations.py`."""

from typing import Any

from tensmith.base.dtypes import DType, float32, float64, int64
from tensmith.ir.graph import control
from tensmith.ir.graph.node import Node
from tensmith.ir.graph.types import TensorType, TupleType
from tensmith.ops.precision import convert
from tensmith.runtime.manifest import TEXT_FUNCTION


def for_each(
    operation: str, *operands: Node, gives: DType = int64, strings: bool = True, **keywords: Any
) -> Node:
    """An element for each of those of the operands, which have one shape."""
    settings = {"operation": operation, "strings": strings, "keywords": keywords}
    return control.host_call(TEXT_FUNCTION, operands, TensorType(gives, operands[0].shape), settings)


def rows_for_each(operation: str, x: Node, counted: bool = False, **keywords: Any) -> list[Node]:
    """A padded row of strings for each of `x`, and if `counted` the length of each."""
    settings = {"operation": operation, "strings": True, "keywords": keywords, "measures": True}
    width = control.size_from(control.host_call(TEXT_FUNCTION, [x], TensorType(int64, ()), settings))
    types = (TensorType(int64, (*x.shape, width)), TensorType(int64, x.shape))[: 1 + counted]
    results = control.host_call(TEXT_FUNCTION, [], TupleType(types))
    return [control.field(results, index) for index in range(len(types))]


def to_strings(x: Node, fixed: bool = False) -> Node:
    numbers = convert(x, float32) if x.dtype.is_half else x
    return for_each("format_numbers", numbers, strings=False, fixed=fixed)


def to_numbers(strings: Node, dtype: DType) -> Node:
    if dtype.is_float:
        return convert(for_each("parse_floats", strings, gives=float64), dtype)
    return convert(for_each("parse_integers", strings, signed=dtype.kind == "int"), dtype)
