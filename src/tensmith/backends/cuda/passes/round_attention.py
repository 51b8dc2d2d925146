"""Rounds attention's operands to bfloat16 as they are written, so that its kernel copies them as they lie.

    matmul(heads(q) * s, heads(k) * s)    ->    matmul(cast(heads(cast(q))), cast(heads(cast(k)))) * (s * s)

The inner casts join the kernels that write `q` and `k`. Any operand that is left is rounded as it is read.
"""

import math

from tensmith.backends.cuda.kernels.attention.pattern import flash_pattern, is_widening
from tensmith.base.dtypes import bfloat16, float32
from tensmith.base.target import Target
from tensmith.compiler.fusion.claims import Claims
from tensmith.compiler.fusion.group import is_update, is_view
from tensmith.compiler.passes.fold_constants import find_weights
from tensmith.compiler.passes.fold_scales import SAFE_SCALES
from tensmith.compiler.passes.simplify import scalar_value
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node, constant
from tensmith.ops.elementwise import cast, mul


def round_attention(graph: Graph, target: Target) -> Graph:
    weights, outputs = find_weights(graph), set(graph.outputs.values())
    claims = Claims(graph, weights, [lambda claims, node: flash_pattern(target, claims, node)])
    paths: dict[tuple[Node, int], list[Node]] = {}  # from each operand back to where it is computed
    for node, group in claims.groups.items():
        slots = (0, 1) if node is group.scores else (1,) if node is group.product else ()
        paths |= {(node, slot): _path(node.inputs[slot], node is group.scores) for slot in slots}
    readers = {node for (product, _), path in paths.items() for node in (product, *path[:-1])}

    def is_free(path: list[Node]) -> bool:
        source = path[-1]
        if source.op is None or source in weights or source.is_routine or is_update(source):
            return False
        private = all(node not in outputs and readers.issuperset(graph.users[node]) for node in path)
        return private and not is_widening(source)

    shared = {path[-1] for path in paths.values() if not is_free(path)}
    new: dict[Node, Node] = {}

    def rule(node: Node, original: Node) -> Node:
        operands, scale = list(node.inputs), 1.0
        for slot in range(len(operands)):
            if (path := paths.get((original, slot))) and path[-1] not in shared:
                operands[slot], scale = (
                    _rounded(path, new[path[-1]]),
                    scale * math.prod(map(_scale, path[:-1])),
                )
        if node.op is not None and operands != list(node.inputs):
            node = node.op(*operands, **node.attributes)
        new[original] = node if scale == 1 else mul(node, constant(scale, float32))
        return new[original]

    return rewrite(graph, rule)


def _path(node: Node, takes_scale: bool) -> list[Node]:
    """Views, and one constant scale."""
    path = [node]
    while is_view(node) or (takes_scale and _scale(node) != 1):
        takes_scale &= is_view(node)
        path.append(node := max(node.inputs, key=lambda operand: not operand.is_constant))
    return path


def _scale(node: Node) -> float:
    if node.op is mul:
        for x, factor in (node.inputs, node.inputs[::-1]):
            value = scalar_value(factor)
            if value and x.shape == node.shape and not x.is_constant and SAFE_SCALES[0] <= value <= 1:
                return value
    return 1


def _rounded(path: list[Node], source: Node) -> Node:
    node = cast(source, dtype=bfloat16)
    for view in reversed(path[:-1]):
        if view.op is not None and view.op not in (mul, cast):
            node = view.op(node, **view.attributes)
    return cast(node, dtype=float32)
