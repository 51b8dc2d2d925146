"""Estimates how much memory a kernel touches, for the profiler and for the choice of a thread count."""

from tensmith.compiler.fusion.group import Group, is_view
from tensmith.ir.expr.size import Size, minimum
from tensmith.ir.graph.node import Node
from tensmith.ops.experts import expert_linear


def unread_bytes(group: Group, operand: Node) -> Size:
    """How much of an operand the group cannot reach, as when it looks up a few rows of a large table."""
    return (operand.size - _reached(group, operand)) * operand.dtype.itemsize


def _reached(group: Group, operand: Node) -> Size:
    if group.product and operand in group.product.inputs:
        return operand.size
    reads: Size = 0
    if (root := group.root).op is expert_linear and operand.shape[:1] == root.inputs[1].shape[:1]:
        return minimum(operand.size, operand.size // root.attributes["experts"] * root.shape[0])
    for node in group.nodes:
        if operand in node.inputs:
            formula = node.formula
            if formula is None or formula.reductions or (node.op is not None and node.op.elementwise):
                return operand.size
            count = _reached(group, node) if is_view(node) and node is not group.root else node.size
            reads += count * sum(node.inputs[read.slot] is operand for read in formula.reads)
    return minimum(operand.size, reads)
