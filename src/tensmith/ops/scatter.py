"""Writes at positions that come from data. Updates to one place are applied in row-major order."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from tensmith.base.dtypes import boolean, float64, int64, uint8, uint64
from tensmith.base.errors import UnsupportedError
from tensmith.ir.expr.formula import Combiner, Tensor, combine
from tensmith.ir.expr.index import Shape, unflatten
from tensmith.ir.expr.size import Size, product, variable
from tensmith.ir.graph.node import Node, require
from tensmith.ir.graph.types import TensorType
from tensmith.ir.schedule.lanes import SCALAR, Lanes, vector_loop
from tensmith.ops.creation import iota, scalar
from tensmith.ops.elementwise import add, div, mul, sub
from tensmith.ops.indexing import checked, gather
from tensmith.ops.movement import along, expand, reshaped, same_shape, sliced
from tensmith.ops.precision import convert
from tensmith.ops.remainder import modulo, truncated
from tensmith.ops.routine import Loops, routine

Reduction: TypeAlias = Combiner | Literal["mean"] | None

_LANES = 8


def _same_type(
    x: Tensor, updates: Tensor, rows: Tensor, *order: Tensor, combiner: Combiner | None, axes: int
) -> TensorType:
    require(x.dtype is updates.dtype, "the types of the data and the updates differ")
    return TensorType(x.dtype, x.shape)


@routine(_same_type)
def update_rows(kernel: Loops, node: Node) -> None:
    """Combine each row of the updates into the row that is `checked` for it, of `x` taken as a matrix.

    A back end may add the `order` that sorts the rows, which changes no result.
    """
    b, (x, updates, rows, *_), combiner = kernel.b, node.inputs, node.attributes["combiner"]
    height, width = product(x.shape[: node.attributes["axes"]]), updates.shape[1]
    column = variable("column", width) if width != 1 else 0

    def write(row: Size, source: Node, source_row: Size, combines: bool) -> None:
        def step(lanes: Lanes) -> None:
            value = kernel.read(source, unflatten(source_row * width + column, source.shape), lanes)
            if combines:
                value = combine(combiner, lanes.load(kernel.output, row * width + column), value)
            lanes.store(kernel.output, row * width + column, value)

        step(SCALAR) if width == 1 else vector_loop(b, column, width, _LANES, step)

    with kernel.task_loop(1):
        if not kernel.in_place:
            with b.loop(height, "row") as row:
                write(row, x, row, False)
        with b.loop(updates.shape[0], "update") as number:
            row = b.index(kernel.read(rows, (number,), SCALAR), "row", height)
            write(row, updates, number, combiner is not None)


def scatter_rows(x: Node, axes: int, rows: Node, updates: Node, reduction: Reduction) -> Node:
    """`rows` are offsets within the first `axes` axes, and each update covers all the others."""
    if reduction == "mean":
        return _mean(x, axes, rows, updates)
    wide = x.dtype if reduction is None else uint8 if x.dtype is boolean else x.dtype.arithmetic
    if x.dtype is boolean and reduction == "sum":
        reduction = "max"
    width = product(x.shape[axes:])
    updates = reshaped(convert(updates, wide), (rows.size, width))
    result = update_rows(
        convert(x, wide), updates, reshaped(rows, (rows.size,)), combiner=reduction, axes=axes
    )
    return convert(result, x.dtype)


def _mean(x: Node, axes: int, rows: Node, updates: Node) -> Node:
    """The old value counts as one of the terms. Integers round down."""
    require(x.dtype is not boolean, "bool has no mean")
    wide = float64 if x.dtype.is_float else uint64 if x.dtype.kind == "uint" else int64
    ones = (expand(scalar(1, wide), shape=shape) for shape in (x.shape[:axes], rows.shape))
    counts = scatter_rows(next(ones), axes, rows, next(ones), "sum")
    width = product(x.shape[axes:])
    own = reshaped(counts, (counts.size, 1))
    old, new = (reshaped(convert(each, wide), (n.size, width)) for each, n in ((x, counts), (updates, rows)))
    rows = reshaped(rows, (rows.size,))
    if x.dtype.is_float:
        mean = div(scatter_rows(old, 1, rows, new, "sum"), own)
    else:  # quotients and remainders are summed apart, since the terms' sum may overflow
        each = gather(own, rows, axis=0)
        wholes = scatter_rows(div(old, own), 1, rows, div(new, each), "sum")
        rests = scatter_rows(truncated(old, own), 1, rows, truncated(new, each), "sum")
        mean = add(wholes, div(sub(rests, modulo(rests, own)), own))
    return convert(reshaped(mean, x.shape), x.dtype)


def _offsets(positions: Sequence[Node], extents: Sequence[Size], shape: Shape) -> Node:
    offset = expand(scalar(0, int64), shape=shape)
    for position, extent in zip(positions, extents):
        offset = add(mul(offset, scalar(extent, int64)), position)
    return offset


def scatter_elements(x: Node, indices: Node, updates: Node, axis: int, reduction: Reduction) -> Node:
    """Each update goes to its own position, but for `axis`, along which `indices` place it."""
    require(x.rank == indices.rank == updates.rank, "the data, the indices and the updates differ in rank")
    positions = []
    for own, (count, extent) in enumerate(zip(indices.shape, x.shape)):
        # Taken as a slice, so that a size beyond the data's is an error.
        regular = (
            along(sliced(iota(count=extent, dtype=int64), 0, 0, count), own, x.rank) if own != axis else None
        )
        positions.append(regular or checked(indices, extent=extent))
    rows = _offsets(positions, x.shape, indices.shape)
    return scatter_rows(x, x.rank, rows, same_shape(updates, shape=indices.shape), reduction)


def scatter_nd(x: Node, indices: Node, updates: Node, reduction: Reduction) -> Node:
    """The last axis of `indices` holds positions along the first axes of `x`."""
    require(indices.rank > 0, "the indices cannot be a scalar")
    outer, depth = indices.shape[:-1], indices.shape[-1]
    if not isinstance(depth, int):
        raise UnsupportedError(f"the last size of the indices must be fixed, but is {depth}")
    require(depth <= x.rank, f"it cannot index {depth} axes of {x}")
    columns = (reshaped(sliced(indices, len(outer), axis, 1), outer) for axis in range(depth))
    positions = [checked(column, extent=extent) for column, extent in zip(columns, x.shape)]
    updates = same_shape(updates, shape=(*outer, *x.shape[depth:]))
    return scatter_rows(x, depth, _offsets(positions, x.shape, outer), updates, reduction)
