"""Reductions."""

from collections.abc import Callable
from typing import TypeAlias

from tensmith.compiler.ops.movement import reshaped
from tensmith.compiler.ops.precision import rounds_once
from tensmith.compiler.ops.reduction import mean, total
from tensmith.frontend.onnx.call import Call, axes_of
from tensmith.frontend.onnx.registry import converts
from tensmith.ir.graph.node import Node

Axes: TypeAlias = tuple[int, ...]

_REDUCTIONS: dict[str, Callable[[Node, Axes], Node]] = {
    "ReduceMean": mean,
    "ReduceSum": total,
}


def _kept(call: Call, result: Node, axes: Axes) -> Node:
    if call["keepdims"]:
        return result
    return reshaped(result, [size for axis, size in enumerate(result.shape) if axis not in axes])


def _register(name: str, apply: Callable[[Node, Axes], Node]) -> None:
    @converts(name, fixed=("axes",))
    def convert_reduction(call: Call, x: Node, axes: Node | None = None) -> Node:
        unless_given = () if call.get("noop_with_empty_axes") else range(x.rank)
        chosen = tuple(sorted(axes_of(call.integers(axes, "axes") or unless_given, x.rank)))
        return _kept(call, rounds_once(apply)(x, chosen), chosen)


for _name, _apply in _REDUCTIONS.items():
    _register(_name, _apply)
