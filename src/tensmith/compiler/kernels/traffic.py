"""Estimates how much memory a kernel touches, for the profiler and for the choice of a thread count."""

from tensmith.compiler.kernels.group import Group
from tensmith.ir.expr.size import Size, minimum
from tensmith.ir.graph.node import Node


def unread_bytes(group: Group, operand: Node) -> Size:
    """How much of an operand the group cannot reach, as when it looks up a few rows of a large table."""
    reads: Size = 0
    for node in group.nodes:
        if operand in node.inputs:
            formula = node.formula
            if formula is None or formula.reductions or (node.op is not None and node.op.elementwise):
                return 0
            reads += node.size * sum(node.inputs[read.slot] is operand for read in formula.reads)
    return (operand.size - minimum(operand.size, reads)) * operand.dtype.itemsize
