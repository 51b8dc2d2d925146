"""Keeps interpolation from gathering, which costs more than transposing the image there and back.

    blend(x, axis=-1)    ->    transpose(blend(stored(transpose(x)), axis=-2))

A vector then holds one pixel of several rows or channels, which share their places and weights.
"""

from tensmith.backends.cpu.isa import isa_of
from tensmith.base.target import Target
from tensmith.compiler.passes.simplify import merge_views
from tensmith.ir.expr.size import at_most, estimate
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node
from tensmith.ops.interpolation import blend, blend_points
from tensmith.ops.movement import channels_first, channels_last, moved, stored

MOST_MOVED = 4  # elements that are worth transposing for each operation


def interpolate_across_rows(graph: Graph, target: Target) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        if node.op not in (blend, blend_points):
            return None
        x, *tables = node.inputs
        lanes, last = isa_of(target).lanes(x.dtype), x.rank - 1
        rows = x.shape[1] if node.op is blend_points else x.shape[last - 1] if last else 1
        if lanes == 1 or 2 * estimate(rows) < lanes or x.dtype.is_half:
            return None
        if at_most(MOST_MOVED * node.definition.flops, x.size):
            return None
        if node.op is blend_points:
            pixels = merge_views(channels_last(x))
            return blend_points(channels_first(pixels if pixels in x.inputs else stored(pixels)), *tables)
        if node.attributes["axis"] != last:
            return None
        return moved(blend(stored(moved(x, last, last - 1)), *tables, axis=last - 1), last - 1, last)

    return rewrite(graph, rule)
