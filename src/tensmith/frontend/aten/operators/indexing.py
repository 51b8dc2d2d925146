"""Reads and writes at positions that come from data."""

from collections.abc import Sequence
from typing import Any

from tensmith.base.dtypes import boolean, int64, uint8
from tensmith.base.errors import UnsupportedError
from tensmith.frontend.aten.call import AtenCall, axis_of, converts, tensor
from tensmith.ir.expr.size import product
from tensmith.ir.graph.node import Node
from tensmith.ops import data_sizes
from tensmith.ops.creation import iota, scalar
from tensmith.ops.elementwise import add, div, maximum, mul, where
from tensmith.ops.indexing import checked, gather, gather_elements
from tensmith.ops.movement import along, concat, expand, inverse, reshaped, sliced, transpose
from tensmith.ops.ordering import cumulative
from tensmith.ops.precision import convert
from tensmith.ops.remainder import floor_divide
from tensmith.ops.scatter import Reduction, scatter_elements, scatter_rows

_REDUCTIONS: dict[str | None, Reduction] = {
    None: None,
    **dict.fromkeys(("add", "sum", "mean"), "sum"),
    **dict.fromkeys(("multiply", "prod"), "prod"),
    "amax": "max",
    "amin": "min",
}


def _positions(index: Node, x: Node, axis: int) -> Node:
    """These operators refuse a negative index, where `index` counts from the end."""
    return checked(index, extent=x.shape[axis], from_end=False)


def at_least_vector(x: Node) -> Node:
    return reshaped(x, x.shape or (1,))


@converts("index_select")
def index_select(call: AtenCall, x: Node, dim: int, index: Node) -> Node:
    x, axis = at_least_vector(x), axis_of(dim, x)
    return reshaped(gather(x, _positions(index, x, axis), axis=axis), call.shape)


@converts("gather")
def gather_(call: AtenCall, x: Node, dim: int, index: Node, sparse_grad: bool = False) -> Node:
    if index.size == 0:  # its rank may then be any
        return call.zeros(0)
    x, axis = at_least_vector(x), axis_of(dim, x)
    return reshaped(gather_elements(x, _positions(at_least_vector(index), x, axis), axis=axis), index.shape)


def _is_mask(index: Node | None) -> bool:
    return index is not None and index.dtype in (boolean, uint8)


class _Selection:
    """NumPy's advanced indexing: the indexed `axes` are read as one, at `offsets`."""

    def __init__(self, x: Node, indices: Sequence[Node | None]) -> None:
        plain = [part for i in indices for part in (data_sizes.nonzero(i) if i and _is_mask(i) else [i])]
        self.axes = [axis for axis, index in enumerate(plain) if index is not None]
        self.others = [axis for axis in range(x.rank) if axis not in self.axes]
        # Neighbouring indices leave their shape in their place; parted ones put it first.
        self.place = self.axes[0] if self.axes[-1] - self.axes[0] < len(self.axes) else 0
        first, *rest = (checked(index, extent=size) for index, size in zip(plain, x.shape) if index)
        for axis, position in zip(self.axes[1:], rest):
            first = add(mul(first, scalar(x.shape[axis], int64)), position)
        self.offsets = first


@converts("index", "_unsafe_index")
def index_(call: AtenCall, x: Node, indices: Sequence[Node | None]) -> Node:
    chosen = _Selection(x, indices)
    before, after = chosen.others[: chosen.place], chosen.others[chosen.place :]
    head, joined, tail = ([x.shape[axis] for axis in axes] for axes in (before, chosen.axes, after))
    rows = reshaped(transpose(x, order=(*before, *chosen.axes, *after)), (*head, product(joined), *tail))
    return gather(rows, chosen.offsets, axis=chosen.place)


@converts("index_put", "_unsafe_index_put")
def index_put(
    call: AtenCall, x: Node, indices: Sequence[Node | None], values: Node, adds: bool = False
) -> Node:
    values, mask = convert(values, x.dtype), indices[0]
    if len(indices) == 1 and mask and _is_mask(mask) and values.size == 1 and not adds:
        mask = reshaped(convert(mask, boolean), (*mask.shape, *(1,) * (x.rank - mask.rank)))
        return where(mask, reshaped(values, ()), x)
    chosen = _Selection(x, indices)
    sizes, place, depth = [x.shape[axis] for axis in chosen.others], chosen.place, chosen.offsets.rank
    shape = (*sizes[:place], *chosen.offsets.shape, *sizes[place:])
    values = expand(reshaped(values, values.shape[max(values.rank - len(shape), 0) :]), shape=shape)
    reduction, end = _REDUCTIONS["sum" if adds else None], chosen.axes[-1] + 1
    if end - place == len(
        chosen.axes
    ):  # neighbouring axes need no transposes, so `x` can be updated in place
        blocks = reshaped(iota(count=product(sizes[:place]), dtype=int64), (*sizes[:place], *(1,) * depth))
        firsts = mul(blocks, scalar(product(x.shape[place:end]), int64))
        return scatter_rows(x, end, add(firsts, chosen.offsets), values, reduction)
    values = transpose(
        values, order=(*range(place, place + depth), *range(place), *range(place + depth, len(shape)))
    )
    order = (*chosen.axes, *chosen.others)
    result = scatter_rows(transpose(x, order=order), len(chosen.axes), chosen.offsets, values, reduction)
    return transpose(result, order=inverse(order))


@converts("scatter")
def scatter(call: AtenCall, x: Node, dim: int, index: Node, source: Any, reduce: str | None = None) -> Node:
    if index.size == 0:
        return x
    rows, index, axis = at_least_vector(x), at_least_vector(index), axis_of(dim, x)
    updates = tensor(source, x.dtype)
    if updates.rank == 0:
        updates = expand(updates, shape=index.shape)
    for own, count in enumerate(index.shape):  # the source may be larger than the index
        updates = sliced(updates, own, 0, count)
    result = scatter_elements(rows, _positions(index, rows, axis), updates, axis, _REDUCTIONS[reduce])
    return reshaped(result, x.shape)


@converts("scatter_add")
def scatter_add(call: AtenCall, x: Node, dim: int, index: Node, source: Node) -> Node:
    return scatter(call, x, dim, index, source, "sum")


@converts("scatter_reduce")
def scatter_reduce(
    call: AtenCall, x: Node, dim: int, index: Node, source: Node, reduce: str, include_self: bool = True
) -> Node:
    if not include_self:
        lowest, highest = x.dtype.limits
        x = scatter(call, x, dim, index, {"prod": 1, "amax": lowest, "amin": highest}.get(reduce, 0))
    result = scatter(call, x, dim, index, source, reduce)
    if reduce != "mean":
        return result
    if x.dtype is boolean:
        raise UnsupportedError("bool has no mean")
    counts = scatter(call, expand(scalar(include_self, int64), shape=x.shape), dim, index, 1, "sum")
    counts = convert(maximum(counts, scalar(1, int64)), x.dtype)
    return (div if x.dtype.is_float else floor_divide)(result, counts)


@converts("index_reduce")
def index_reduce(
    call: AtenCall, x: Node, dim: int, index: Node, source: Node, *how: str, **options: bool
) -> Node:
    source = at_least_vector(source)
    places = expand(along(at_least_vector(index), axis_of(dim, x), source.rank), shape=source.shape)
    return scatter_reduce(call, x, dim, places, source, how[0], **options)


@converts("put")
def put(call: AtenCall, x: Node, index: Node, source: Node, adds: bool = False) -> Node:
    return scatter_rows(x, x.rank, checked(index, extent=x.size), source, "sum" if adds else None)


@converts("masked_scatter")
def masked_scatter(call: AtenCall, x: Node, mask: Node, source: Node) -> Node:
    mask, x = (expand(each, shape=call.shape) for each in (mask, x))
    flags = reshaped(convert(mask, int64), (x.size,))
    # Position 0 holds a filler, for the elements that take nothing.
    supply = concat(expand(scalar(0, x.dtype), shape=(1,)), reshaped(source, (source.size,)), axis=0)
    taken = gather(supply, mul(cumulative(flags, 0, "sum"), flags), axis=0)
    return where(mask, reshaped(taken, x.shape), x)
