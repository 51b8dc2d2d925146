"""Tables of vectors: lookups, and bags of them."""

import math
from typing import Any

from tensmith.base.dtypes import int64
from tensmith.frontend.aten.call import AtenCall, converts
from tensmith.frontend.aten.operators.reduction import norm
from tensmith.ir.expr.formula import Combiner
from tensmith.ir.graph.node import Node
from tensmith.ops import elementwise as ops
from tensmith.ops.creation import iota, scalar
from tensmith.ops.indexing import checked, gather, guarded
from tensmith.ops.movement import expand, pad_axis, reshaped, sliced
from tensmith.ops.ordering import cumulative
from tensmith.ops.precision import convert, widen
from tensmith.ops.reduction import reduce
from tensmith.ops.scatter import scatter_rows

_SUM, _MEAN, _MAX = range(3)


@converts("embedding")
def embedding(call: AtenCall, table: Node, index: Node, *training: object) -> Node:
    return gather(table, checked(index, extent=table.shape[0], from_end=False), axis=0)


@converts("embedding_renorm")
def shorten_rows(call: AtenCall, table: Node, index: Node, longest: float, order: float) -> Node:
    places = checked(reshaped(index, (index.size,)), extent=table.shape[0])
    rows = widen(gather(table, places, axis=0))
    length, limit = norm(rows, order, (1,)), scalar(longest, rows.dtype)
    shortened = ops.mul(rows, ops.div(limit, ops.add(length, scalar(1e-7, rows.dtype))))
    rows = convert(ops.where(ops.less(limit, length), shortened, rows), table.dtype)
    return scatter_rows(table, 1, places, rows, None)


def _are_even(call: AtenCall, index: Node, offsets: Node) -> bool:
    """Whether the bags are the rows of a matrix, whose offsets PyTorch makes by `arange(0, size, width)`."""
    source = call.node.args[2]
    if str(source.target) != "aten.arange.start_step" or len(source.args) < 3 or source.args[0] != 0:
        return False
    width = source.args[2]
    return bool(offsets.size * call.values.get(width, width) == index.size)


def _bag_of_each(offsets: Node, count: Any) -> Node:
    """For each of `count` indices. What lies beyond the last offset is in the last bag."""
    offsets, zero = convert(offsets, int64), scalar(0, int64)
    previous = pad_axis(offsets, zero, 0, 1, -1)
    is_first = ops.equal(iota(count=offsets.size, dtype=int64), zero)
    rises = ops.where(is_first, ops.equal(offsets, zero), ops.less_equal(previous, offsets))
    starts = guarded(offsets, rises, message="the offsets must start at 0 and never fall")
    ones, marks = (expand(scalar(n, int64), shape=(size,)) for n, size in ((1, offsets.size), (0, count + 1)))
    marks = scatter_rows(marks, 1, checked(starts, extent=count + 1, from_end=False), ones, "sum")
    return ops.sub(cumulative(sliced(marks, 0, 0, count), 0, "sum"), scalar(1, int64))


@converts("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(call: AtenCall, *arguments: Any) -> list[Node]:
    """An empty bag gives zeros. The other results are only for PyTorch's own gradient."""
    named, (table, index, offsets), bags = call.named(arguments), arguments[:3], call.shape[0]
    if bags == 0:
        return [call.zeros(0)]
    is_even = not named["include_last_offset"] and _are_even(call, index, offsets)
    index = reshaped(index, (bags, index.size // bags) if is_even else index.shape)
    rows, column = widen(embedding(call, table, index)), (*index.shape, 1)
    if (weights := named["per_sample_weights"]) is not None:
        rows = ops.mul(rows, reshaped(widen(weights), column))
    combiner: Combiner = "max" if named["mode"] == _MAX else "sum"
    nothing, zero, one = (scalar(n, rows.dtype) for n in (-math.inf if combiner == "max" else 0, 0, 1))
    counted = expand(one, shape=column)
    if named["padding_idx"] >= 0:
        is_padding = reshaped(ops.equal(convert(index, int64), scalar(named["padding_idx"], int64)), column)
        rows, counted = ops.where(is_padding, nothing, rows), ops.where(is_padding, zero, one)
    places = None if is_even else _bag_of_each(offsets, index.size)

    def combined(x: Node, how: Combiner, start: Node) -> Node:
        if places is None:
            return reshaped(reduce(x, combiner=how, axes=(1,)), (bags, x.shape[2]))
        return sliced(
            scatter_rows(expand(start, shape=(offsets.size, x.shape[1])), 1, places, x, how), 0, 0, bags
        )

    result, counts = combined(rows, combiner, nothing), combined(counted, "sum", zero)
    if named["mode"] == _MEAN:
        result = ops.div(result, ops.maximum(counts, one))
    elif named["mode"] == _MAX:
        result = ops.where(ops.equal(counts, zero), zero, result)
    return [convert(result, call.dtype)]
