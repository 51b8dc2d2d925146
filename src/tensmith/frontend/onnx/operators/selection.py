"""Operators that choose elements by their values."""

from tensmith.base.dtypes import float32, int64
from tensmith.frontend.onnx.call import OnnxCall, axis_of
from tensmith.frontend.onnx.registry import converts
from tensmith.frontend.onnx.string_requests import for_each
from tensmith.ir.expr.size import product
from tensmith.ir.graph.node import Node, require
from tensmith.ops import data_sizes, ordering
from tensmith.ops.creation import scalar
from tensmith.ops.indexing import gather
from tensmith.ops.movement import concat, expand, moved, reshaped
from tensmith.ops.suppression import suppress


def _with_axis(call: OnnxCall, x: Node) -> tuple[Node, int]:
    """Without an axis, all the elements count as one vector."""
    axis = call.get("axis")
    return (reshaped(x, (x.size,)), 0) if axis is None else (x, axis_of(axis, x.rank))


@converts("TopK", fixed=("K",))
def top_k(call: OnnxCall, x: Node, k: Node | None = None) -> tuple[Node, Node]:
    (count,) = call.sizes(reshaped(k, ()), "K") if k else (call["k"],)
    return ordering.top(x, count, axis_of(call["axis"], x.rank), bool(call.get("largest", 1)))


@converts("NonZero")
def nonzero(call: OnnxCall, x: Node) -> Node:
    if x.rank == 0:
        return expand(scalar(0, int64), shape=(0, data_sizes.flat_nonzero(x).size))
    return concat(*(reshaped(each, (1, each.size)) for each in data_sizes.nonzero(x)), axis=0)


@converts("Compress")
def compress(call: OnnxCall, x: Node, condition: Node) -> Node:
    require(condition.rank == 1, f"its condition must be a vector, but is {condition}")
    x, axis = _with_axis(call, x)
    return gather(x, data_sizes.flat_nonzero(condition), axis=axis)


@converts("Unique")
def unique(call: OnnxCall, x: Node) -> list[Node]:
    x, axis = _with_axis(call, x)
    rows = moved(for_each("rank", x) if call.string_operands and call.flag("sorted") else x, axis, 0)
    firsts, groups, counts = data_sizes.distinct_rows(
        reshaped(rows, (rows.shape[0], product(rows.shape[1:])))
    )
    if not call.flag("sorted"):
        order = ordering.argsort(firsts, descending=False)
        firsts, counts = (gather(each, order, axis=0) for each in (firsts, counts))
        groups = gather(ordering.argsort(order, descending=False), groups, axis=0)
    return [gather(x, firsts, axis=axis), firsts, groups, counts]


@converts("NonMaxSuppression")
def non_max_suppression(
    call: OnnxCall,
    boxes: Node,
    scores: Node,
    most: Node | None = None,
    overlap: Node | None = None,
    least: Node | None = None,
) -> Node:
    most, overlap, least = (reshaped(x, ()) if x and x.size != 0 else None for x in (most, overlap, least))
    most, overlap = most or scalar(0, int64), overlap or scalar(0, float32)
    return suppress(boxes, scores, most, overlap, least, call.flag("center_point_box"))
