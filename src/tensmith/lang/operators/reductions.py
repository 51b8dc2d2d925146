"""Sums, extremes and running totals along axes."""

from collections.abc import Callable
from typing import Any

from tensmith.base.dtypes import boolean, int64
from tensmith.ir.expr.formula import Combiner, Formula, Tensor, compute
from tensmith.ir.expr.size import minimum, product
from tensmith.ir.graph.node import Node, op, require_at_most
from tensmith.lang.expressions import Expr
from tensmith.lang.operation import operator
from tensmith.lang.operators.arguments import along, axes_of
from tensmith.ops import ordering, reduction
from tensmith.ops.movement import reshaped
from tensmith.ops.precision import as_float, convert

Axes = tuple[int, ...]


def _reduction(name: str, function: Callable[[Node, Axes], Node]) -> Callable[..., Expr]:
    def build(x: Node, axis: Any = None, keepdims: bool = False) -> Node:
        axes = tuple(sorted(axes_of(axis, x.rank)))
        result = function(x, axes)
        return result if keepdims else reshaped(result, [n for at, n in enumerate(x.shape) if at not in axes])

    return operator(build, name)


def _counted(x: Node) -> Node:
    return convert(x, int64) if x.dtype is boolean else x


@op
def not_empty(x: Tensor, *, axes: Axes) -> Formula:
    count = product(x.shape[axis] for axis in axes)
    others = product(size for axis, size in enumerate(x.shape) if axis not in axes)
    require_at_most(minimum(others, 1), count, "an empty axis has no largest or smallest element")
    return compute(x.dtype, x.shape, lambda *i: x[i])


def _checked_extreme(combiner: Combiner, x: Node, axes: Axes) -> Node:
    checked = not_empty(x, axes=axes)
    return reduction.extreme(checked if checked.checks else x, combiner, axes)


def _truth(combiner: Combiner, x: Node, axes: Axes) -> Node:
    return reduction.extreme(convert(x, boolean), combiner, axes)


def _variance(x: Node, axes: Axes) -> Node:
    x = as_float(x)
    return convert(reduction.mean_and_variance(x, axes)[1], x.dtype)


sum_ = _reduction("sum", lambda x, axes: reduction.total(_counted(x), axes))
prod = _reduction("prod", lambda x, axes: reduction.reduce(_counted(x), combiner="prod", axes=axes))
mean = _reduction("mean", lambda x, axes: reduction.mean(as_float(x), axes))
variance = _reduction("variance", _variance)
max_ = _reduction("max", lambda x, axes: _checked_extreme("max", x, axes))
min_ = _reduction("min", lambda x, axes: _checked_extreme("min", x, axes))
any_ = _reduction("any", lambda x, axes: _truth("max", x, axes))
all_ = _reduction("all", lambda x, axes: _truth("min", x, axes))
logsumexp = _reduction("logsumexp", reduction.log_sum_exp)


def _position(name: str, combiner: Combiner) -> Callable[..., Expr]:
    def build(x: Node, axis: int | None = None, keepdims: bool = False) -> Node:
        rows, place = along(_counted(x), axis)
        result = reduction.position_of_extreme(rows, combiner, place)
        if keepdims:
            return reshaped(result, (1,) * x.rank) if axis is None else result
        return reshaped(result, (*rows.shape[:place], *rows.shape[place + 1 :]))

    return operator(build, name)


def _running(name: str, combiner: Combiner) -> Callable[..., Expr]:
    def build(x: Node, axis: int | None = None) -> Node:
        x, place = along(_counted(x), axis)
        return ordering.cumulative(x, place, combiner)

    return operator(build, name)


argmax, argmin = _position("argmax", "max"), _position("argmin", "min")
cumsum, cumprod = _running("cumsum", "sum"), _running("cumprod", "prod")
