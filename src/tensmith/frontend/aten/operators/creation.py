"""Tensors made from numbers, numbers taken from tensors, and operators that give nothing."""

from __future__ import annotations

from typing import Any

from tensmith.base.dtypes import boolean, float64, int64
from tensmith.base.errors import UnsupportedError
from tensmith.frontend.aten.call import AtenCall, converts, tensor
from tensmith.frontend.aten.operators.elementwise import scaled
from tensmith.frontend.aten.sizes import may_be_negative, size_of_data
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import Node
from tensmith.ops import random
from tensmith.ops.creation import iota
from tensmith.ops.elementwise import add
from tensmith.ops.flow import insist_on
from tensmith.ops.movement import expand, reshaped
from tensmith.ops.ordering import argsort
from tensmith.ops.precision import convert


@converts("full", "full_like", "fill", "copy")
def full(call: AtenCall, like: object, value: Any, non_blocking: bool = False) -> Node:
    return expand(tensor(value, call.dtype), shape=call.shape)


@converts("empty", "empty_strided", "empty_permuted", "empty_like", "new_empty_strided")
def empty(call: AtenCall, *layout: object) -> Node:
    return full(call, None, 0)


@converts("scalar_tensor")
def scalar_tensor(call: AtenCall, value: Any) -> Node:
    return tensor(value, call.dtype)


@converts("arange")
def arange(call: AtenCall, start: Any, end: Any = None, step: Any = 1) -> Node:
    wide = float64 if call.dtype.is_float else int64
    steps = scaled(iota(count=call.shape[0], dtype=wide), step)
    return convert(steps if end is None or start == 0 else add(steps, tensor(start, wide)), call.dtype)


@converts("_local_scalar_dense")
def item(call: AtenCall, x: Node) -> Size | Node:
    x = reshaped(x, ())
    return convert(x, float64) if x.dtype.is_float else size_of_data(x, may_be_negative(call.example))


@converts("_assert_async")
def data_assertion(call: AtenCall, holds: Node, message: str = "an assertion failed") -> None:
    insist_on(reshaped(convert(holds, boolean), ()), message)


@converts("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
def assertion(call: AtenCall, *arguments: object, **options: object) -> None:
    """Types were checked in tracing, and ranges come with an `_assert_scalar`."""


def _key(call: AtenCall) -> Node:
    return random.draw(seed=None, stream=call.node.name)


@converts("rand.default", "rand_like.default")
def uniform(call: AtenCall, like: object) -> Node:
    return random.uniform(_key(call), call.shape, call.dtype)


@converts("randn.default", "randn_like.default")
def normal(call: AtenCall, like: object) -> Node:
    return random.normal(_key(call), call.shape, call.dtype)


@converts("randperm.default")
def permutation(call: AtenCall, count: Size) -> Node:
    return convert(argsort(random.uniform(_key(call), (count,), float64), descending=False), call.dtype)


@converts("native_dropout")
def dropout(call: AtenCall, x: Node, share: float, train: bool | None) -> list[Node]:
    if train is not False and share > 0:
        raise UnsupportedError("dropout in training mode is not supported: call eval() on the module")
    return [x]
