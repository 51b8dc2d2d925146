"""Copies one region's nodes into a graph of their own, which the importer can take."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, GraphModule

from tensmith.dynamo import nodes
from tensmith.dynamo.layouts import dense_order, is_row_major
from tensmith.dynamo.nodes import value_of
from tensmith.dynamo.partition import Partition
from tensmith.frontend.aten.pairs import make_interface_real
from tensmith.frontend.aten.traced import Traced


@dataclass(frozen=True)
class Subgraph:
    """Its nodes have the names of the originals, which are what these fields hold."""

    traced: Traced
    members: Sequence[Any]
    operands: dict[str, Any]  # the node that each of these inputs stands for
    symbols: dict[str, Any]  # and the symbol, for the rest
    results: Sequence[Any]
    updates: dict[str, int]  # the inputs that it may overwrite, each with the place of its new value


def extract(module: Any, partition: Partition, members: Sequence[Any], readers: Sequence[Any]) -> Subgraph:
    """`readers` are the nodes that come after the region."""
    graph, inside = Graph(), set(members)
    operands = {x.name: x for node in members for x in partition.sources(node) if x not in inside}
    copies = {node: _placeholder(graph, name, value_of(node)) for name, node in operands.items()}

    def copy(node: Any) -> Any:
        if node not in copies:
            if nodes.is_arithmetic(node):  # the importer reads its expression, and not its operands
                copies[node] = graph.create_node("call_function", int, name=node.name)
                copies[node].meta["val"] = value_of(node)
            else:
                copies[node] = graph.node_copy(node, copy)
        return copies[node]

    for node in members:
        copy(node)
    symbols, first = {}, next(iter(graph.nodes))
    for symbol in sorted(nodes.symbols_in([*map(value_of, copies)]), key=str):
        if (definer := partition.definers.get(symbol)) is not None and definer not in inside:
            number = next(x for x in nodes.numbers_in(value_of(definer)) if nodes.is_symbol(x, symbol))
            with graph.inserting_before(first):
                symbols[_placeholder(graph, f"symbol_{symbol}", number).name] = symbol
    read = {source for reader in readers for source in partition.reads(reader)}
    results = [node for node in members if node in read and torch.is_tensor(value_of(node))]
    graph.output([copies[node] for node in results])
    make_interface_real(graph)
    outputs = {f"output_{number}": node for number, node in enumerate(results)}
    orders = {
        name: (*order, *[x.ndim] * x.is_complex())  # whose parts lie along one more axis
        for name, node in (operands | outputs).items()
        if torch.is_tensor(x := value_of(node)) and (order := dense_order(x)) and list(order) != sorted(order)
    }
    traced = Traced(GraphModule(module, graph), {}, list(outputs), orders, passes_extents=True)
    return Subgraph(traced, members, operands, symbols, results, _updates(operands, results, readers))


def _updates(operands: dict[str, Any], results: list[Any], readers: Sequence[Any]) -> dict[str, int]:
    """The results that will be copied over inputs which nothing else reads later, as a cache's are."""
    uses = Counter(nodes.base_of(x) for reader in readers for x in reader.all_input_nodes)
    copies = (reader.args[:2] for reader in readers if reader.target is nodes.aten.copy_.default)
    return {
        old.name: results.index(new)
        for old, new in copies
        if old.name in operands and new in results and uses[old] == 1
        if all(is_row_major(x := value_of(node)) and not x.is_complex() for node in (old, new))
    }


def _placeholder(graph: Any, name: str, value: Any) -> Any:
    node = graph.placeholder(name)
    node.meta["val"] = value
    return node
