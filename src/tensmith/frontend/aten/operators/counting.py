"""Histograms, and results whose length comes from data."""

from __future__ import annotations

import math
from typing import Any

from tensmith.base.dtypes import boolean, int64
from tensmith.base.errors import UnsupportedError
from tensmith.frontend.aten.call import AtenCall, axis_of, converts, tensor
from tensmith.frontend.aten.sizes import size_of_data
from tensmith.ir.expr.size import Size, product
from tensmith.ir.graph.node import Node
from tensmith.ops import data_sizes
from tensmith.ops import elementwise as ops
from tensmith.ops.creation import iota, scalar
from tensmith.ops.indexing import checked, gather, guarded
from tensmith.ops.movement import concat, expand, moved, reshaped
from tensmith.ops.ordering import cumulative
from tensmith.ops.precision import convert
from tensmith.ops.reduction import extreme, total
from tensmith.ops.remainder import modulo
from tensmith.ops.scatter import scatter_rows
from tensmith.ops.searching import search_sorted


def _flat(x: Node) -> Node:
    return reshaped(x, (x.size,))


def _tally(bins: Size, places: Node, weights: Node) -> Node:
    zeros = expand(scalar(0, weights.dtype), shape=(bins,))
    return scatter_rows(zeros, 1, places, expand(weights, shape=places.shape), "sum")


@converts("nonzero")
def nonzero(call: AtenCall, x: Node) -> Node:
    if x.rank == 0:
        return expand(scalar(0, int64), shape=(data_sizes.flat_nonzero(x).size, 0))
    return concat(*(reshaped(each, (each.size, 1)) for each in data_sizes.nonzero(x)), axis=1)


@converts("nonzero_static")
def nonzero_static(call: AtenCall, x: Node, size: Size, fill_value: int = -1) -> Node:
    if x.size == 0 or x.rank == 0:
        return expand(scalar(fill_value, int64), shape=call.shape)
    so_far = cumulative(convert(convert(_flat(x), boolean), int64), 0, "sum")
    offsets = search_sorted(so_far, reshaped(iota(count=size, dtype=int64), (size, 1)), after_equals=True)
    columns = [
        modulo(ops.div(offsets, scalar(product(x.shape[axis + 1 :]), int64)), scalar(extent, int64))
        for axis, extent in enumerate(x.shape)
    ]
    found = ops.less(offsets, scalar(x.size, int64))
    return ops.where(found, concat(*columns, axis=1), scalar(fill_value, int64))


@converts("masked_select")
def masked_select(call: AtenCall, x: Node, mask: Node) -> Node:
    places = data_sizes.flat_nonzero(expand(mask, shape=x.shape))
    return gather(_flat(expand(x, shape=mask.shape)), places, axis=0)


@converts("repeat_interleave.Tensor")
def repeat_positions(call: AtenCall, repeats: Node, output_size: Size | None = None) -> Node:
    repeats = convert(repeats, int64)
    repeats = guarded(
        repeats, ops.less_equal(scalar(0, int64), repeats), message="a count of repeats is negative"
    )
    length = reshaped(total(repeats, (0,)), ())
    count = size_of_data(length, signed=False) if output_size is None else output_size
    fits = ops.equal(length, scalar(count, int64))
    ends = guarded(cumulative(repeats, 0, "sum"), fits, message="output_size is not the sum of the repeats")
    return convert(search_sorted(ends, iota(count=count, dtype=int64), after_equals=True), call.dtype)


@converts("bincount")
def bincount(call: AtenCall, x: Node, weights: Node | None = None, least: Size = 0) -> Node:
    x = convert(x, int64)
    highest = ops.maximum(reshaped(extreme(x, "max", (0,)), ()), scalar(least - 1, int64))
    bins = size_of_data(ops.add(highest, scalar(1, int64)), signed=False)
    return _tally(bins, checked(x, extent=bins, from_end=False), tensor(weights or 1, call.dtype))


@converts("histc")
def histogram(call: AtenCall, x: Node, bins: int = 100, low: Any = 0, high: Any = 0) -> Node:
    """Equal bounds stand for the data's own."""
    if x.dtype.is_half:
        raise UnsupportedError("PyTorch rounds the positions of 16-bit floats among the bins in its own way")
    x = _flat(x)
    one = scalar(1, x.dtype)
    if low == high and x.size != 0:
        low, high = (extreme(x, combiner, (0,)) for combiner in ("min", "max"))
    low, high = tensor(low, x.dtype), tensor(high, x.dtype)
    margin = convert(ops.equal(low, high), x.dtype)
    low, high = ops.sub(low, margin), ops.add(high, margin)
    width = ops.sub(high, low)
    width = guarded(width, ops.less(width, scalar(math.inf, x.dtype)), message="the range is not finite")
    inside = ops.logical_and(ops.less_equal(low, x), ops.less_equal(x, high))
    place = ops.div(ops.mul(ops.sub(x, low), scalar(bins, x.dtype)), width)
    place = ops.where(inside, ops.minimum(place, ops.sub(scalar(bins, x.dtype), one)), scalar(0, x.dtype))
    places = checked(convert(place, int64), extent=bins, from_end=False)
    return convert(_tally(bins, places, convert(inside, int64)), call.dtype)


def _distinct(call: AtenCall, x: Node, dim: int | None, sorts: bool) -> list[Node]:
    """The distinct slices or elements, each one's place among them, and their counts. NaNs all differ."""
    slices = _flat(x) if dim is None else moved(x, axis_of(dim, x), 0)
    rows = reshaped(slices, (slices.shape[0], product(slices.shape[1:])))
    firsts, places, counts = data_sizes.distinct_rows(rows, sorts=sorts, nans_match=False)
    values = gather(slices, firsts, axis=0)
    if dim is None:
        return [values, reshaped(places, x.shape), counts]
    return [moved(values, 0, axis_of(dim, x)), places, counts]


@converts("_unique2", "unique_dim", "unique_consecutive")
def unique(call: AtenCall, *arguments: Any) -> list[Node | None]:
    named = call.named(arguments)
    results = _distinct(call, named["self"], named.get("dim"), sorts=call.name != "unique_consecutive")
    wanted = (
        True,
        *(named[name] or named.get("dim") is not None for name in ("return_inverse", "return_counts")),
    )
    return [result if is_wanted else None for result, is_wanted in zip(results, wanted)]
