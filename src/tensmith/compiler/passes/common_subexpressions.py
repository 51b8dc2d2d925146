"""Computes each distinct value once."""

from collections.abc import Hashable

from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node
from tensmith.ops.creation import SMALL_CONSTANT


def merge_common_subexpressions(graph: Graph) -> Graph:
    """Merge nodes that apply one operator to the same inputs, and small constants that have the same bits."""
    first: dict[Hashable, Node] = {}

    def merge(node: Node, _: Node) -> Node:
        if node.data is None:
            return first.setdefault((node.op, node.inputs, tuple(sorted(node.attributes.items()))), node)
        if node.data.size <= SMALL_CONSTANT:
            return first.setdefault((node.dtype, node.shape, node.data.tobytes()), node)
        return node

    return rewrite(graph, merge)
