"""Operators that see how PyTorch would have laid a tensor out in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensmith.base.dtypes import int64
from tensmith.base.errors import UnsupportedError
from tensmith.frontend.aten.call import AtenCall, converts
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import Node
from tensmith.ops.bits import regrouped_bits
from tensmith.ops.creation import iota
from tensmith.ops.movement import reshaped, transpose
from tensmith.ops.precision import convert
from tensmith.ops.scatter import scatter_rows
from tensmith.ops.strided import strided


def _viewed(node: Any) -> Any:
    """The FX node that this one is a view of, in the same type, or None."""
    producer = node.args[0] if getattr(node.target, "__name__", "") == "getitem" else node
    name = getattr(producer.target, "__name__", "")
    if name.startswith("_unsafe_view") or (getattr(producer.target, "is_view", False) and "_neg" not in name):
        source = producer.args[0]
        return source if source.meta["val"].dtype == node.meta["val"].dtype else None
    return None


def base_of(node: Any) -> Any:
    """The FX node that all of this one's views lead back to."""
    while (source := _viewed(node)) is not None:
        node = source
    return node


def _storage(call: AtenCall) -> tuple[Node, Size]:
    """The first operand's storage, as far as the graph knows it, and the offset where that starts."""
    base = base_of(call.node.args[0])
    example, x = base.meta["val"], call.values[base]
    order = tuple(example.dim_order())
    if not example.permute(order).is_contiguous():
        raise UnsupportedError("it reads the storage of a tensor with gaps or overlaps")
    return reshaped(transpose(x, order=order), (x.size,)), call.sizes.value(example.storage_offset())


def _offset(call: AtenCall, given: Size | None) -> Any:
    return call.sizes.value(call.operand(0).storage_offset()) if given is None else given


@converts("as_strided", "as_strided_copy")
def as_strided(
    call: AtenCall, x: Node, shape: Sequence[Size], strides: Sequence[Size], offset: Any = None
) -> Node:
    storage, start = _storage(call)
    return strided(storage, shape=tuple(shape), strides=tuple(strides), offset=_offset(call, offset) - start)


@converts("as_strided_scatter")
def as_strided_scatter(
    call: AtenCall, x: Node, update: Node, shape: Sequence[Size], strides: Sequence[Size], offset: Any = None
) -> Node:
    storage, start = _storage(call)
    positions = iota(count=storage.size, dtype=int64)
    places = strided(
        positions, shape=tuple(shape), strides=tuple(strides), offset=_offset(call, offset) - start
    )
    changed = scatter_rows(storage, 1, places, convert(update, x.dtype), None)
    own = tuple(map(call.sizes.value, call.operand(0).stride()))
    return strided(changed, shape=x.shape, strides=own, offset=_offset(call, None) - start)


@converts("view.dtype", "view_copy.dtype")
def view_as_type(call: AtenCall, x: Node, dtype: object) -> Node:
    return regrouped_bits(x, call.dtype)
