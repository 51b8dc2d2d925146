"""Reductions, norms and distances."""

import math
from collections.abc import Callable
from typing import Any

from tensmith.base.dtypes import boolean, int64, uint8
from tensmith.frontend.aten.call import AtenCall, axes_of, axis_of, converts, tensor
from tensmith.frontend.aten.operators.indexing import at_least_vector
from tensmith.ir.expr.formula import Combiner
from tensmith.ir.expr.size import product
from tensmith.ir.graph.node import Node
from tensmith.ops import reduction as ops
from tensmith.ops.creation import iota, scalar
from tensmith.ops.elementwise import absolute, div, maximum, mul, power, sqrt, sub
from tensmith.ops.indexing import gather
from tensmith.ops.movement import reshaped
from tensmith.ops.ordering import cumulative
from tensmith.ops.precision import convert, widen
from tensmith.ops.searching import search_sorted


def _number(x: Node) -> Node:
    return convert(x, uint8) if x.dtype is boolean else widen(x)


def _result(call: AtenCall, x: Node) -> Node:
    return reshaped(convert(x, call.dtype), call.shape)


def _combining(combiner: Combiner) -> Callable[..., Node]:
    def converter(call: AtenCall, x: Node, dims: Any = None, keepdim: bool = False) -> Node:
        return _result(
            call, ops.reduce(_number(convert(x, call.dtype)), combiner=combiner, axes=axes_of(dims, x))
        )

    return converter


converts("sum")(_combining("sum"))
converts("prod")(_combining("prod"))
converts("amax", "max.default")(_combining("max"))
converts("amin", "min.default")(_combining("min"))


@converts("any")
def any_(call: AtenCall, x: Node, dims: Any = None, keepdim: bool = False) -> Node:
    axes = () if dims == [] else axes_of(dims, x)
    return _result(call, ops.reduce(_number(convert(x, boolean)), combiner="max", axes=axes))


@converts("mean")
def mean(call: AtenCall, x: Node, dims: Any = None, keepdim: bool = False) -> Node:
    return _result(call, ops.mean(convert(x, call.dtype), axes_of(dims, x)))


@converts("var.correction")
def variance(
    call: AtenCall, x: Node, dims: Any = None, correction: Any = None, keepdim: bool = False
) -> Node:
    x, axes = widen(x), axes_of(dims, x)
    centred, count = sub(x, ops.mean(x, axes)), scalar(product(x.shape[axis] for axis in axes), x.dtype)
    freedom = maximum(
        sub(count, tensor(1 if correction is None else correction, x.dtype)), scalar(0, x.dtype)
    )
    return _result(call, div(ops.total(mul(centred, centred), axes), freedom))


@converts("var_mean.correction")
def variance_and_mean(call: AtenCall, x: Node, dims: Any = None, **options: Any) -> list[Node]:
    return [variance(call, x, dims, **options), mean(call, x, dims)]


def norm(x: Node, order: float, axes: tuple[int, ...]) -> Node:
    if order == 2:
        return sqrt(ops.total(mul(x, x), axes))
    if math.isinf(order):
        return ops.reduce(absolute(x), combiner="max" if order > 0 else "min", axes=axes)
    if order in (0, 1):
        return ops.total(absolute(x) if order else convert(convert(x, boolean), x.dtype), axes)
    return power(ops.total(power(absolute(x), scalar(order, x.dtype)), axes), scalar(1 / order, x.dtype))


@converts("linalg_vector_norm")
def vector_norm(call: AtenCall, x: Node, order: float = 2, dims: Any = None, keepdim: bool = False) -> Node:
    return _result(call, norm(convert(x, call.dtype.arithmetic), order, axes_of(dims, x)))


@converts("_cdist_forward")
def distances(call: AtenCall, a: Node, b: Node, order: float, mode: object = None) -> Node:
    a, b = reshaped(a, (*a.shape[:-1], 1, a.shape[-1])), reshaped(b, (*b.shape[:-2], 1, *b.shape[-2:]))
    gaps = sub(widen(a), widen(b))
    return _result(call, norm(gaps, order, (gaps.rank - 1,)))


@converts("_pdist_forward")
def distances_within(call: AtenCall, x: Node, order: float = 2) -> Node:
    """Between each row and the later ones."""
    count = x.shape[0]
    rows, pairs = iota(count=count, dtype=int64), iota(count=call.shape[0], dtype=int64)
    ends = cumulative(sub(scalar(count - 1, int64), rows), 0, "sum")
    first = search_sorted(ends, pairs, after_equals=True)
    second = sub(scalar(count, int64), sub(gather(ends, first, axis=0), pairs))
    return _result(
        call, norm(sub(*(gather(widen(x), each, axis=0) for each in (first, second))), order, (1,))
    )


@converts("dist")
def distance(call: AtenCall, a: Node, b: Node, order: float = 2) -> Node:
    gaps = sub(*(convert(x, call.dtype.arithmetic) for x in (a, b)))
    return _result(call, norm(gaps, order, axes_of(None, gaps)))


def _extreme(call: AtenCall) -> Combiner:
    return "max" if "max" in call.name else "min"


@converts("argmax", "argmin")
def position(call: AtenCall, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    rows = reshaped(x, (x.size,)) if dim is None else at_least_vector(x)
    return reshaped(
        ops.position_of_extreme(_number(rows), _extreme(call), axis_of(dim or 0, rows)), call.shape
    )


@converts("max.dim", "min.dim")
def extreme_and_position(call: AtenCall, x: Node, dim: int, keepdim: bool = False) -> list[Node]:
    return [_combining(_extreme(call))(call, x, dim), position(call, x, dim)]
