"""Softmax and the normalisations."""

from collections.abc import Callable

from tensmith.compiler.ops import normalization as ops
from tensmith.compiler.ops.movement import reshaped
from tensmith.compiler.ops.precision import convert
from tensmith.frontend.onnx.call import Call, axis_of, require_fits
from tensmith.frontend.onnx.registry import converts
from tensmith.frontend.onnx.tensors import dtype_of
from tensmith.ir.expr.size import product
from tensmith.ir.graph.node import Node


def _along_axis(call: Call, x: Node, apply: Callable[[Node, int], Node]) -> Node:
    """Before opset 13, the axes from `axis` on counted as one."""
    axis = axis_of(call["axis"], x.rank)
    if call.version >= 13:
        return apply(x, axis)
    return reshaped(apply(reshaped(x, (*x.shape[:axis], product(x.shape[axis:]))), axis), x.shape)


@converts("Softmax")
def softmax(call: Call, x: Node) -> Node:
    return _along_axis(call, x, ops.softmax)


@converts("LogSoftmax")
def log_softmax(call: Call, x: Node) -> Node:
    return _along_axis(call, x, ops.log_softmax)


@converts("LayerNormalization")
def layer_normalization(call: Call, x: Node, scale: Node, bias: Node | None = None) -> list[Node]:
    require_fits(scale, x.shape, "scale")
    if bias is not None:
        require_fits(bias, x.shape, "bias")
    result, *statistics = ops.layer_norm(x, scale, bias, axis_of(call["axis"], x.rank), call["epsilon"])
    return [result, *(convert(statistic, dtype_of(call["stash_type"])) for statistic in statistics)]
