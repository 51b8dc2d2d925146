"""Reductions."""

from collections.abc import Callable

from tensmith.frontend.onnx.call import Axes, OnnxCall, axis_of
from tensmith.frontend.onnx.registry import converts
from tensmith.ir.expr.formula import Combiner
from tensmith.ir.graph.node import Node
from tensmith.ops.elementwise import absolute, log, mul, sqrt
from tensmith.ops.movement import reshaped
from tensmith.ops.ordering import cumulative
from tensmith.ops.precision import as_float, rounds_once
from tensmith.ops.reduction import extreme, log_sum_exp, mean, position_of_extreme, reduce, total

# Each result is converted back to its operand's type.
_REDUCTIONS: dict[str, Callable[[Node, Axes], Node]] = {
    "ReduceL1": lambda x, axes: total(absolute(x), axes),
    "ReduceL2": lambda x, axes: sqrt(total(mul(real := as_float(x), real), axes)),
    "ReduceLogSum": lambda x, axes: log(total(as_float(x), axes)),
    "ReduceLogSumExp": lambda x, axes: log_sum_exp(as_float(x), axes),
    "ReduceMax": lambda x, axes: extreme(x, "max", axes),
    "ReduceMean": mean,
    "ReduceMin": lambda x, axes: extreme(x, "min", axes),
    "ReduceProd": lambda x, axes: reduce(x, combiner="prod", axes=axes),
    "ReduceSum": total,
    "ReduceSumSquare": lambda x, axes: total(mul(x, x), axes),
}


def _kept(call: OnnxCall, result: Node, axes: Axes) -> Node:
    if call.flag("keepdims"):
        return result
    return reshaped(result, [size for axis, size in enumerate(result.shape) if axis not in axes])


def _register(name: str, apply: Callable[[Node, Axes], Node]) -> None:
    @converts(name, fixed=("axes",))
    def convert_reduction(call: OnnxCall, x: Node, axes: Node | None = None) -> Node:
        def over(listed: Axes | None) -> Node:
            chosen = listed or (() if call.flag("noop_with_empty_axes") else tuple(range(x.rank)))
            return _kept(call, rounds_once(apply)(x, chosen), chosen)

        return call.with_axes(axes, x.rank, over)


for _name, _apply in _REDUCTIONS.items():
    _register(_name, _apply)


def _position(call: OnnxCall, x: Node, combiner: Combiner) -> Node:
    axis = axis_of(call["axis"], x.rank)
    return _kept(call, position_of_extreme(x, combiner, axis, call.flag("select_last_index")), (axis,))


@converts("ArgMax")
def arg_max(call: OnnxCall, x: Node) -> Node:
    return _position(call, x, "max")


@converts("ArgMin")
def arg_min(call: OnnxCall, x: Node) -> Node:
    return _position(call, x, "min")


def _cumulative(call: OnnxCall, x: Node, axis: Node, combiner: Combiner) -> Node:
    exclusive, reverse = call.flag("exclusive"), call.flag("reverse")
    return call.with_axis(axis, x.rank, lambda chosen: cumulative(x, chosen, combiner, exclusive, reverse))


@converts("CumSum", fixed=("axis",))
def cumulative_sum(call: OnnxCall, x: Node, axis: Node) -> Node:
    return _cumulative(call, x, axis, "sum")


@converts("CumProd", fixed=("axis",))
def cumulative_product(call: OnnxCall, x: Node, axis: Node) -> Node:
    return _cumulative(call, x, axis, "prod")


@converts("LogCumSumExp")
def cumulative_log_sum_exp(call: OnnxCall, x: Node) -> Node:
    return cumulative(x, axis_of(call["axis"], x.rank), "log_sum_exp")
