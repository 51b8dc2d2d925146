"""Reduces a large tensor to a few numbers in two steps.

    sum(x: float32[1048576])    ->    sum(sum(reshape(x, [256, 4096]), axis=1))

Threads can then share the work, and sums round less.
"""

from tensmith.ir.expr.size import ceil_div, estimate, product
from tensmith.ir.graph.graph import Graph, rewrite
from tensmith.ir.graph.node import Node, constant
from tensmith.ops.movement import pad_axis, reshaped
from tensmith.ops.precision import convert, widen
from tensmith.ops.reduction import reduce, total

FEW_RESULTS = 8
LARGE = 1 << 17  # elements for each result; a softmax over a vocabulary is faster in one kernel
CHUNK_LENGTHS = range(4096, 255, -1)
LONG_COLUMN = 1024
BLOCK_ROWS = 64


def split_reductions(graph: Graph) -> Graph:
    return rewrite(graph, lambda node, _: _by_blocks(node) or _by_chunks(node) if node.op is reduce else None)


def _by_blocks(node: Node) -> Node | None:
    """Totals down long columns, as over an image's pixels, take a block of rows at a time."""
    (x,), combiner, axes = node.inputs, node.attributes["combiner"], node.attributes["axes"]
    if not axes or axes != tuple(range(axes[0], axes[-1] + 1)) or not x.dtype.is_float:
        return None
    parts = x.shape[: axes[0]], x.shape[axes[0] : axes[-1] + 1], x.shape[axes[-1] + 1 :]
    outer, rows, columns = map(product, parts)
    if combiner != "sum" or estimate(columns) <= FEW_RESULTS or estimate(rows, LONG_COLUMN**2) < LONG_COLUMN:
        return None
    blocks, x = ceil_div(rows, BLOCK_ROWS), reshaped(widen(x), (outer, rows, columns))
    x = pad_axis(x, constant(0, x.dtype), 1, 0, blocks * BLOCK_ROWS - rows)
    partial = total(reshaped(x, (outer, blocks, BLOCK_ROWS, columns)), (2,))
    return convert(reshaped(total(partial, (1,)), node.shape), node.dtype)


def _by_chunks(node: Node) -> Node | None:
    x, combiner, results = node.inputs[0], node.attributes["combiner"], estimate(node.size)
    if not 0 < results <= FEW_RESULTS or estimate(x.size) < LARGE * results:
        return None
    axes = [axis for axis in node.attributes["axes"] if x.shape[axis] != 1]
    x, extent = widen(x), x.shape[axes[0]]
    if len(axes) == 1:
        chunk = next((length for length in CHUNK_LENGTHS if extent % length == 0), None)
        if chunk is None:
            return None
        x = reshaped(x, (*x.shape[: axes[0]], extent // chunk, chunk, *x.shape[axes[0] + 1 :]))
        axes.append(axes[0] + 1)
    partial = reduce(x, combiner=combiner, axes=(axes[-1],))
    whole = reduce(partial, combiner=combiner, axes=tuple(axes[:-1]))
    return convert(reshaped(whole, node.shape), node.dtype)
