"""Pools small channels-first images with a vector of channels, which their rows would leave half empty.

pool(transpose(x))    ->    stored(pool(stored(transpose(x))))
"""

from tensmith.backends.cpu.isa import isa_of
from tensmith.base.target import Target
from tensmith.compiler.passes.simplify import merge_views
from tensmith.ir.expr.size import at_most, product
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node
from tensmith.ops.movement import channels_first, stored, transpose
from tensmith.ops.windows import pool

LEAST_READS = 2  # of each element, which pay for transposing it


def pool_across_channels(graph: Graph, target: Target) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        if node.op is not pool or (x := node.inputs[0]).op is not transpose:
            return None
        windows, lanes = node.attributes["windows"], isa_of(target).lanes(x.dtype)
        if merge_views(channels_first(x)) is not x.inputs[0] or not at_most(lanes, x.shape[-1]):
            return None
        if not at_most(2 * windows[-1].count, lanes):
            return None
        if not at_most(LEAST_READS * product(w.stride for w in windows), product(w.size for w in windows)):
            return None
        return stored(pool(stored(x), **node.attributes))

    return rewrite(graph, rule)
