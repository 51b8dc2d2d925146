"""Lets products of 16-bit floats use the float32 templates."""

from tensmith.base.dtypes import float32
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node
from tensmith.ops.elementwise import cast
from tensmith.ops.products import conv, matmul


def widen_products(graph: Graph) -> Graph:
    """Cast the operands up and the result down, which is what their formulas do anyway."""

    def rule(node: Node, _: Node) -> Node | None:
        if node.op is None or node.op not in (conv, matmul) or not node.dtype.is_half:
            return None
        wide = node.op(*(cast(operand, dtype=float32) for operand in node.inputs), **node.attributes)
        return cast(wide, dtype=node.dtype)

    return rewrite(graph, rule)
