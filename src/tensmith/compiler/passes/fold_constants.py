"""Finds what can be computed at compile time."""

from tensmith.compiler.ops.creation import settle
from tensmith.ir.graph.evaluate import is_foldable
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node


def fold_constants(graph: Graph) -> Graph:
    """Replace each small result that follows from constants and sizes with its value."""
    return rewrite(graph, lambda node, _: settle(node))


def find_weights(graph: Graph) -> set[Node]:
    """Constants, and the nodes that are recipes over them. Those are run as the artifact is written."""
    weights: set[Node] = set()
    for node in graph.nodes:
        if weights.issuperset(node.inputs) and is_foldable(node):
            weights.add(node)
    return weights
