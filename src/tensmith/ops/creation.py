"""Tensors made from sizes alone."""

import numpy as np

from tensmith.base.dtypes import DType, int64
from tensmith.ir.expr.formula import Formula, compute
from tensmith.ir.expr.index import Shape, flatten
from tensmith.ir.expr.scalar import Expr, expr, less, select
from tensmith.ir.expr.size import Poly, Size, at_most
from tensmith.ir.graph.evaluate import evaluate, is_foldable, static_shape
from tensmith.ir.graph.known import known_elements
from tensmith.ir.graph.node import Node, constant, op

SMALL_CONSTANT = 4096  # elements; larger results stay recipes until the artifact is written


@op
def iota(*, count: Size, dtype: DType) -> Formula:
    """0, 1, 2 and so on."""
    return compute(dtype, (count,), lambda i: i)


@op
def sizes(*, values: tuple[Size, ...], shape: Shape, dtype: DType) -> Formula:
    """A small tensor whose elements, in row-major order, are symbolic sizes."""

    def element(*i: Size) -> Expr:
        result = expr(values[-1])
        for position in reversed(range(len(values) - 1)):
            result = select(less(flatten(i, shape), position + 1), values[position], result)
        return result

    return compute(dtype, shape, element)


def scalar(value: float | Poly, dtype: DType) -> Node:
    """A number or a size as a tensor of rank 0."""
    if isinstance(value, Poly):
        return sizes(values=(value,), shape=(), dtype=dtype)
    return constant(value, dtype)


def size_vector(values: Shape) -> Node:
    if all(isinstance(value, int) for value in values):
        return constant(static_shape(values), int64)
    return sizes(values=values, shape=(len(values),), dtype=int64)


def settle(node: Node) -> Node:
    """`node` as a constant or a `sizes`, if it is small and known at compile time; otherwise unchanged."""
    if node.op is None or node.op is sizes or not at_most(node.size, SMALL_CONSTANT):
        return node
    if all(operand.is_constant for operand in node.inputs) and is_foldable(node):
        return constant(evaluate(node).copy())
    values = known_elements(node)
    if values is None or not all(isinstance(extent, int) for extent in node.shape):
        return node
    if all(isinstance(value, int) for value in values):
        return constant(np.array(values, node.dtype.numpy).reshape(static_shape(node.shape)))
    return sizes(values=values, shape=node.shape, dtype=node.dtype)
