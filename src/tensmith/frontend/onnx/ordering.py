"""Puts a graph's nodes in an order in which they can run."""

import heapq
from collections.abc import Collection, Sequence

from tensmith.base.errors import ModelError
from tensmith.frontend.onnx.protos import NodeProto
from tensmith.frontend.onnx.subgraphs import reads


def node_name(node: NodeProto, position: int) -> str:
    return node.name if node.name and isinstance(node.name, str) else f"{node.op_type}_{position}"


def execution_order(nodes: Sequence[NodeProto], given: Collection[str]) -> list[int]:
    """The nodes' positions, each after those it reads from. A sorted graph keeps its order."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for value in filter(None, node.output):
            if value in producers or value in given:
                raise ModelError(
                    f"node {node_name(node, position)!r} defines {value!r}, which is already defined"
                )
            producers[value] = position

    waiting: list[set[int]] = [set() for _ in nodes]
    readers: list[set[int]] = [set() for _ in nodes]
    for position, node in enumerate(nodes):
        for value in reads(node):
            if value in producers:
                waiting[position].add(producers[value])
                readers[producers[value]].add(position)
            elif value not in given:
                raise ModelError(f"node {node_name(node, position)!r} reads {value!r}, which nothing defines")

    order = []
    ready = [position for position, needs in enumerate(waiting) if not needs]
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers[order[-1]]:
            waiting[reader].remove(order[-1])
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(order) < len(nodes):
        names = [repr(node_name(nodes[position], position)) for position in _cycle(waiting)]
        shown = names if len(names) <= 8 else [*names[:7], "..."]
        raise ModelError(f"the graph has a cycle: {' -> '.join([*shown, names[0]])}")
    return order


def _cycle(waiting: Sequence[set[int]]) -> list[int]:
    """Every node that still waits does so on another that waits, so following them comes round."""
    position = next(position for position, needs in enumerate(waiting) if needs)
    path: dict[int, int] = {}
    while position not in path:
        path[position] = len(path)
        position = min(waiting[position])
    return list(path)[path[position] :][::-1]
