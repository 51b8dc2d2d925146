"""Replaces the routines that walk in order with launches that the GPU's threads can share.

argsort(x)                     ->    merge_runs(x, sort_tiles(x))
scan(x)                        ->    scan_chunks(x, chunk_totals(x))
update_rows(x, updates, rows)  ->    update_rows(x, updates, rows, argsort(rows))
"""

from itertools import pairwise

from tensmith.backends.cuda.gpus import Gpu
from tensmith.backends.cuda.kernels.scan import Lines, chunk_totals, compact_chunks, scan_chunks
from tensmith.backends.cuda.kernels.scatter import needs_order
from tensmith.backends.cuda.kernels.sorting import TILE, Runs, merge_runs, sort_tiles
from tensmith.ir.expr.size import Size, at_most
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node
from tensmith.ops.data_sizes import compact
from tensmith.ops.ordering import argsort, scan
from tensmith.ops.scatter import update_rows

_MERGED = 16  # runs that become one in a level. Each element searches them all
_MERGED_SHORT = 64  # where they are cut to a few of the best
_SHORT_RUN = 128
_LAST_SYMBOLIC_SPAN = 1 << 17  # the level after this merges all that there are


def parallel_routines(graph: Graph, gpu: Gpu) -> Graph:
    def totals(x: Node, lines: Lines) -> list[Node]:
        chunks = lines.chunks(gpu)
        return [] if chunks == 1 else [chunk_totals(x, lines=lines, chunks=chunks)]

    def rule(node: Node, _: Node) -> Node | None:
        if not node.is_routine or not node.inputs or 0 in node.shape:
            return None
        x = node.inputs[0]
        if node.op is argsort:
            return _sorted(x, node.shape[-1], node.attributes["descending"])
        if node.op is update_rows and needs_order(node):
            order = _sorted(node.inputs[2], node.inputs[2].size, descending=False)
            return update_rows(*node.inputs, order, **node.attributes)
        if node.op is scan:
            lines = Lines(
                x.shape, node.attributes.get("axis", -1) % x.rank, x.dtype, node.attributes["combiner"]
            )
            return scan_chunks(x, *totals(x, lines), lines=lines)
        if node.op is compact:
            lines = Lines(x.shape, 0, x.dtype, "sum")
            return compact_chunks(x, *totals(x, lines), lines=lines, count=node.size)
        return None

    return rewrite(graph, rule)


def _sorted(x: Node, count: Size, descending: bool) -> Node:
    """The positions of the best `count` of each row."""
    extent, merged = x.shape[-1], _MERGED_SHORT if at_most(count, _SHORT_RUN) else _MERGED
    spans = [TILE]
    while not at_most(extent, spans[-1]) and (isinstance(extent, int) or spans[-1] < _LAST_SYMBOLIC_SPAN):
        spans.append(spans[-1] * merged)
    whole = spans[:-1] if at_most(extent, spans[-1]) else spans
    levels = [Runs(extent, span, count) for span in (*whole, extent)]
    positions = sort_tiles(x, runs=levels[0], descending=descending)
    for old, runs in pairwise(levels):
        positions = merge_runs(x, positions, old=old, runs=runs, descending=descending)
    return positions
