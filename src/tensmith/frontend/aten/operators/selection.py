"""Sorting, order statistics, searching and running totals.

Where PyTorch leaves it open which of several equal elements it names, these take the order of a stable sort.
"""

from typing import Any

from tensmith.base.dtypes import boolean, int64, uint8
from tensmith.frontend.aten.call import AtenCall, axis_of, converts, tensor
from tensmith.frontend.aten.operators.elementwise import common_type
from tensmith.frontend.aten.operators.indexing import at_least_vector
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import Node
from tensmith.ops import elementwise as ops
from tensmith.ops import ordering
from tensmith.ops.creation import iota, scalar
from tensmith.ops.indexing import checked, gather_elements
from tensmith.ops.movement import along, expand, extend, reshaped, sliced
from tensmith.ops.precision import convert
from tensmith.ops.reduction import position_of_extreme, total
from tensmith.ops.searching import search_sorted

_ACCUMULATIONS: dict[str, ordering.Accumulation] = {
    "cumsum": "sum",
    "cumprod": "prod",
    "logcumsumexp": "log_sum_exp",
    "_logcumsumexp": "log_sum_exp",
}


def _ordered(x: Node) -> Node:
    return convert(x, uint8) if x.dtype is boolean else x


def _positions(x: Node, axis: int) -> Node:
    return along(iota(count=x.shape[axis], dtype=int64), axis, x.rank)


def _results(call: AtenCall, values: Node, positions: Node) -> list[Node]:
    return [reshaped(convert(values, call.dtype), call.shape), reshaped(positions, call.shape)]


@converts(*_ACCUMULATIONS)
def cumulative(call: AtenCall, x: Node, dim: int) -> Node:
    rows = at_least_vector(_ordered(convert(x, call.dtype)))
    combiner = "max" if call.dtype is boolean and call.name == "cumsum" else _ACCUMULATIONS[call.name]
    return reshaped(convert(ordering.cumulative(rows, axis_of(dim, x), combiner), call.dtype), call.shape)


@converts("cummax", "cummin")
def running_extreme(call: AtenCall, x: Node, dim: int) -> list[Node]:
    """The latest of equals is named, and a NaN beats all."""
    rows, axis = at_least_vector(_ordered(x)), axis_of(dim, x)
    values = ordering.cumulative(rows, axis, "max" if call.name == "cummax" else "min")
    leads = ops.logical_or(ops.equal(rows, values), ops.logical_not(ops.equal(rows, rows)))
    positions = ops.where(leads, _positions(rows, axis), scalar(0, int64))
    return _results(call, values, ordering.cumulative(positions, axis, "max"))


@converts("topk")
def top(
    call: AtenCall, x: Node, count: Size, dim: int = -1, largest: bool = True, ordered: bool = True
) -> list[Node]:
    return _results(call, *ordering.top(at_least_vector(x), count, axis_of(dim, x), largest))


@converts("sort")
def sort(
    call: AtenCall, x: Node, dim: int = -1, descending: bool = False, stable: object = None
) -> list[Node]:
    return top(call, x, at_least_vector(x).shape[dim], dim, descending)


@converts("kthvalue")
def kth_value(call: AtenCall, x: Node, k: Size, dim: int = -1, keepdim: bool = False) -> list[Node]:
    axis = axis_of(dim, x)
    return _results(
        call, *(sliced(y, axis, k - 1, 1) for y in ordering.top(at_least_vector(x), k, axis, False))
    )


def _sorted(x: Node, axis: int) -> tuple[Node, Node]:
    return ordering.top(x, x.shape[axis], axis, False)


@converts("median.dim", "nanmedian.dim")
def median_along(call: AtenCall, x: Node, dim: int, keepdim: bool = False) -> list[Node]:
    """The lower of two middles. Unless they are passed over, the first NaN is the median."""
    rows, axis = at_least_vector(x), axis_of(dim, x)
    numbers, one = total(convert(ops.equal(rows, rows), int64), (axis,)), scalar(1, int64)
    place = ops.div(ops.sub(numbers, one), scalar(2, int64))  # it rounds toward 0
    if call.name == "median":
        place = ops.where(ops.less(numbers, scalar(rows.shape[axis], int64)), numbers, place)
    return _results(call, *(gather_elements(each, place, axis=axis) for each in _sorted(rows, axis)))


@converts("median.default", "nanmedian.default")
def median(call: AtenCall, x: Node) -> Node:
    if x.size == 0 and x.dtype.is_float:
        return scalar(float("nan"), x.dtype)
    return median_along(call, reshaped(x, (x.size,)), 0)[0]


@converts("mode")
def mode(call: AtenCall, x: Node, dim: int = -1, keepdim: bool = False) -> list[Node]:
    """The end of the first of the longest runs in sorted order."""
    axis = axis_of(dim, x)
    values, order = _sorted(at_least_vector(x), axis)
    continues = ops.equal(values, extend(values, axis=axis, before=1, after=-1, mode="edge"))
    positions = _positions(values, axis)
    starts = ordering.cumulative(ops.where(continues, scalar(0, int64), positions), axis, "max")
    place = position_of_extreme(ops.sub(positions, starts), "max", axis)
    return _results(call, *(gather_elements(each, place, axis=axis) for each in (values, order)))


def _search(call: AtenCall, edges: Node, values: Any, right: bool, sorter: Node | None = None) -> Node:
    dtype = common_type(call.operand(0), call.operand(1))
    edges, values = (_ordered(tensor(each, dtype)) for each in (edges, values))
    if sorter is not None:
        order = checked(sorter, extent=edges.shape[-1], from_end=False)
        edges = gather_elements(edges, order, axis=edges.rank - 1)
    return convert(search_sorted(edges, expand(values, shape=call.shape), right), call.dtype)


@converts("searchsorted")
def search(call: AtenCall, edges: Node, values: Any, **options: Any) -> Node:
    right = options.get("right", False) or options.get("side") == "right"
    return _search(call, edges, values, right, options.get("sorter"))


@converts("bucketize")
def bucketize(call: AtenCall, values: Any, edges: Node, out_int32: bool = False, right: bool = False) -> Node:
    return _search(call, edges, values, right)
