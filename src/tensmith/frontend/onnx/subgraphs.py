"""The graphs that nodes hold as attributes, and the limits on a model's size."""

from collections.abc import Iterator

from tensmith.base.errors import UnsupportedError
from tensmith.frontend.onnx.protos import GraphProto, ModelProto, NodeProto

DEEPEST_GRAPHS = 24
MOST_NODES = 500_000


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def all_graphs(root: GraphProto) -> Iterator[GraphProto]:
    """`root`, and those inside it at any depth."""
    pending = [(root, 0)]
    for graph, depth in pending:
        if depth > DEEPEST_GRAPHS:
            raise UnsupportedError(f"branches and loops are nested more than {DEEPEST_GRAPHS} deep")
        yield graph
        pending += ((inner, depth + 1) for node in graph.node for inner in subgraphs(node))


def count_nodes(model: ModelProto) -> int:
    """Refuses a model that is too large or too deep."""
    count = 0
    for root in (model.graph, *(GraphProto(node=function.node) for function in model.functions)):
        for graph in all_graphs(root):
            if (count := count + len(graph.node)) > MOST_NODES:
                raise UnsupportedError(f"the model has more than {MOST_NODES:,} nodes")
    return count


def own_names(graph: GraphProto) -> set[str]:
    """What a graph defines before its first node."""
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return {each.name for each in (*graph.input, *graph.initializer, *sparse)}


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, and the values around it that its graphs use."""
    return [*filter(None, node.input), *(name for graph in subgraphs(node) for name in outer_names(graph))]


def outer_names(graph: GraphProto) -> list[str]:
    defined = own_names(graph).union(name for node in graph.node for name in node.output)
    used = (*(name for node in graph.node for name in reads(node)), *(value.name for value in graph.output))
    return [name for name in dict.fromkeys(used) if name not in defined]
