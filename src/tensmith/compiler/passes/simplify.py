"""Algebraic clean-up. A rule keeps NaN, infinities and signed zeros, and may only change the rounding."""

import math

from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node, Op, constant, origin
from tensmith.ops.elementwise import add, cast, div, erf, gelu, mul, power, sub
from tensmith.ops.movement import concat, expand, pad, reshape, slice_, transpose

SMALL_POWERS = (2, 3, 4)


def simplify(graph: Graph) -> Graph:
    """Drop operators that change nothing, merge chains of views, and replace costly forms with cheap ones."""

    def rule(node: Node, _: Node) -> Node:
        node = merge_views(node)
        return _operand_unchanged(node) or _small_power(node) or _written_out_gelu(node) or node

    return rewrite(graph, rule)


def merge_views(node: Node) -> Node:
    """Make one reshape of two, or one transpose of two, and drop it if it changes nothing."""
    if node.op not in (reshape, transpose):
        return node
    source = node.inputs[0]
    if source.op is node.op:
        with origin(source.sources + node.sources):
            if node.op is reshape:
                node = reshape(source.inputs[0], shape=node.shape)
            else:
                order = tuple(source.attributes["order"][axis] for axis in node.attributes["order"])
                node = transpose(source.inputs[0], order=order)
    return _operand_unchanged(node) or node


def scalar_value(node: Node) -> float | None:
    return node.data.item() if node.data is not None and node.is_constant and node.size == 1 else None


def _operand_unchanged(node: Node) -> Node | None:
    for slot, operand in enumerate(node.inputs):
        if (operand.dtype, operand.shape) == (node.dtype, node.shape) and _passes_through(node, slot):
            return operand
    return None


def _passes_through(node: Node, slot: int) -> bool:
    """Whether `node` equals an operand that has its type and shape."""
    attributes = node.attributes
    if node.op in (reshape, expand, cast, concat):
        return True
    if node.op is transpose:
        return bool(attributes["order"] == tuple(range(node.rank)))
    if node.op is slice_:
        return bool(attributes.get("step", 1) == 1 and attributes["start"] == 0)
    if node.op is pad:
        return slot == 0 and all(amount == 0 for amount in attributes["before"])
    if node.op in (add, mul) or (node.op in (sub, div, power) and slot == 0):
        other = scalar_value(node.inputs[1 - slot])
        if node.op in (mul, div, power):
            return other == 1
        # -0.0 + 0.0 is 0.0, so only one of the two zeros is neutral.
        return other == 0 and (not node.dtype.is_float or (math.copysign(1, other) < 0) == (node.op is add))
    return False


def _small_power(node: Node) -> Node | None:
    if node.op is not power or node.dtype.is_half or node.shape != node.inputs[0].shape:
        return None
    x, exponent = node.inputs[0], scalar_value(node.inputs[1])
    if exponent == -1:
        return div(constant(1, x.dtype), x)
    if exponent not in SMALL_POWERS:
        return None
    square = mul(x, x)
    return square if exponent == 2 else mul(square, x if exponent == 3 else square)


def _with_scalar(node: Node, operator: Op, value: float) -> Node | None:
    """The `x` for which `node` is `operator(x, value)`, to within float32's rounding of `value`."""
    if node.op is operator:
        for slot in (0,) if operator is div else (0, 1):
            found = scalar_value(node.inputs[1 - slot])
            if found is not None and math.isclose(found, value, rel_tol=2**-23):
                return node.inputs[slot]
    return None


def _written_out_gelu(node: Node) -> Node | None:
    """`0.5 * x * (1 + erf(x / sqrt(2)))`, with the factors in any order."""
    if node.op is not mul or node.dtype.itemsize != 4:
        return None
    for inner, outer in (node.inputs, node.inputs[::-1]):
        factors = [*inner.inputs, outer] if inner.op is mul else []
        for factor in factors:
            error = _with_scalar(factor, add, 1)
            if error is None or error.op is not erf:
                continue
            scaled = error.inputs[0]
            x = _with_scalar(scaled, div, math.sqrt(2)) or _with_scalar(scaled, mul, math.sqrt(0.5))
            if x is not None and x in factors and 0.5 in map(scalar_value, factors) and x.shape == node.shape:
                with origin(name for part in (scaled, error, factor, inner, node) for name in part.sources):
                    return gelu(x)
    return None
