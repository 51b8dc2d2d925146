"""Finds what can be computed at compile time."""

from tensmith.base.dtypes import int8, uint8
from tensmith.compiler.fusion.group import is_product, is_view
from tensmith.ir.graph.evaluate import is_foldable
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node
from tensmith.ops.creation import settle
from tensmith.ops.elementwise import cast, mul, sub


def fold_constants(graph: Graph) -> Graph:
    """Replace each small result that follows from constants and sizes with its value."""
    kept = {step for node in graph.nodes if is_product(node) for step in _dequantisation(node.inputs[1])}
    return rewrite(graph, lambda node, original: node if original in kept else settle(node))


def _dequantisation(weight: Node) -> list[Node]:
    """The steps that widen bytes into a product's weight. The integer kernels need to see those bytes."""
    steps = []
    while weight.dtype not in (int8, uint8):
        if weight.op not in (cast, sub, mul) and not is_view(weight):
            return []
        steps.append(weight)
        weight = weight.inputs[0]
    return steps


def find_weights(graph: Graph) -> set[Node]:
    """Constants, and the nodes that are recipes over them. Those are run as the artifact is written."""
    weights: set[Node] = set()
    for node in graph.nodes:
        if weights.issuperset(node.inputs) and is_foldable(node):
            weights.add(node)
    return weights
