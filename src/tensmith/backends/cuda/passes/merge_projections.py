"""Makes one product of attention's projections, which saves launches and has more blocks to fill the GPU.

    q = x @ wq + bq              all = x @ concat(wq, wk, wv) + concat(bq, bk, bv)
    k = x @ wk + bk      ->      q, k, v = all[..., :n], all[..., n : 2 * n], all[..., 2 * n :]
    v = x @ wv + bv

Only products that go on to views are merged, since any other reader would have been a free epilogue.
"""

from collections.abc import Collection, Iterator, Sequence

from tensmith.compiler.fusion.group import is_product
from tensmith.compiler.passes.fold_constants import find_weights
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node, origin
from tensmith.ops.elementwise import add, cast
from tensmith.ops.movement import concat, reshape, reshaped, slice_
from tensmith.ops.products import matmul

_FEWEST, _MOST = 3, 4  # products. Results that are merged all take memory together
_ALIGNED_COLUMNS = 16  # so that each part's rows start at a sector


def merge_projections(graph: Graph) -> Graph:
    weights = find_weights(graph)
    ends = {end: chains for chains in _families(graph, weights) for end in chains[-1]}
    new: dict[Node, Node] = {x: x for x in graph.inputs}
    merged: dict[Node, Node] = {}

    def rule(node: Node, original: Node) -> Node:
        if stages := ends.get(original):
            first, earlier = stages[0][0], stages[-1][: stages[-1].index(original)]
            if first not in merged:
                merged[first] = _merged(new[first.inputs[0]], stages, weights)
            start = sum(each.shape[-1] for each in earlier)
            node = slice_(merged[first], axis=node.rank - 1, start=start, count=node.shape[-1])
        new[original] = node
        return node

    return rewrite(graph, rule)


def _families(graph: Graph, weights: Collection[Node]) -> Iterator[list[list[Node]]]:
    """The stages of each: its products, and then each operator that all of them go through."""
    for x, users in graph.users.items():
        products = [user for user in users if x not in weights and _is_projection(user, weights)]
        if not _FEWEST <= len(products) <= _MOST or any(
            p.attributes != products[0].attributes for p in products
        ):
            continue
        stages = [products]
        while following := _following(graph, stages[-1], weights):
            stages.append(following)
        readers = (user for end in stages[-1] for user in graph.users[end])
        if all(user.op is reshape for user in readers) and set(stages[-1]).isdisjoint(graph.outputs.values()):
            yield stages


def _is_projection(node: Node, weights: Collection[Node]) -> bool:
    if node.op is not matmul or not is_product(node) or node.inputs[1] not in weights:
        return False
    return node.inputs[1].rank == 2 and node.shape[-1] % _ALIGNED_COLUMNS == 0


def _following(graph: Graph, stage: Sequence[Node], weights: Collection[Node]) -> list[Node]:
    """The only readers of `stage`, if all are one cast, or all add a bias."""
    if any(len(graph.users[node]) != 1 or node in graph.outputs.values() for node in stage):
        return []
    users = [graph.users[node][0] for node in stage]
    casts = all(user.op is cast and user.dtype is users[0].dtype for user in users)
    return users if casts or all(user.op is add and _bias(user, weights) for user in users) else []


def _bias(node: Node, weights: Collection[Node]) -> Node | None:
    for y, bias in (node.inputs, node.inputs[::-1]):
        if bias in weights and y.shape == node.shape and bias.shape[-1:] == (bias.size,) == node.shape[-1:]:
            return bias
    return None


def _merged(x: Node, stages: Sequence[Sequence[Node]], weights: Collection[Node]) -> Node:
    with origin(name for stage in stages for node in stage for name in node.sources):
        y = matmul(x, concat(*(node.inputs[1] for node in stages[0]), axis=1), **stages[0][0].attributes)
        for stage in stages[1:]:
            if stage[0].op is cast:
                y = cast(y, dtype=stage[0].dtype)
            else:
                biases = filter(None, (_bias(node, weights) for node in stage))
                y = add(y, concat(*(reshaped(bias, (bias.size,)) for bias in biases), axis=0))
        return y
