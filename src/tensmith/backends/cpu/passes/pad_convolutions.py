"""Pads an input of few channels in memory, so that GEMM reads a line of the window as one segment."""

from dataclasses import replace

from tensmith.backends.cpu.kernels.gemm.problems import needs_padding
from tensmith.ir.expr.size import at_most, maximum
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node, constant
from tensmith.ops.movement import pad
from tensmith.ops.products import conv

THIN_CHANNELS = 8


def pad_thin_convolutions(graph: Graph) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        if node.op is not conv or node.attributes["groups"] != 1 or node.rank < 3:
            return None
        (x, w), windows = node.inputs, node.attributes["windows"]
        last, extent = windows[-1], x.shape[-2]
        if not at_most(x.shape[-1], THIN_CHANNELS) or last.dilation != 1 or not needs_padding(last, extent):
            return None
        after = maximum(last.reach - extent, 0)
        others = (0,) * (x.rank - 2)
        padded = pad(x, constant(0, x.dtype), before=(*others, last.before, 0), after=(*others, after, 0))
        return conv(padded, w, **{**node.attributes, "windows": (*windows[:-1], replace(last, before=0))})

    return rewrite(graph, rule)
