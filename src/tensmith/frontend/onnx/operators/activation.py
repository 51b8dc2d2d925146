"""Activation functions."""

import math

from tensmith.base.dtypes import boolean
from tensmith.base.errors import UnsupportedError
from tensmith.compiler.ops import elementwise as ops
from tensmith.compiler.ops.creation import scalar, settle
from tensmith.compiler.ops.movement import expand, reshaped
from tensmith.compiler.ops.precision import rounds_once
from tensmith.frontend.onnx.call import Call
from tensmith.frontend.onnx.registry import converts
from tensmith.ir.graph.node import Node


def _times(x: Node, factor: float) -> Node:
    return x if factor == 1 else ops.mul(x, scalar(factor, x.dtype))


def _plus(x: Node, term: float) -> Node:
    return ops.add(x, scalar(term, x.dtype))


@converts("Relu")
def relu(call: Call, x: Node) -> Node:
    return ops.maximum(x, scalar(0, x.dtype))


@converts("Sigmoid")
def sigmoid(call: Call, x: Node) -> Node:
    return ops.sigmoid(x)


@converts("Clip")
def clip(call: Call, x: Node, low: Node | None = None, high: Node | None = None) -> Node:
    if call.version < 11:
        low, high = scalar(call["min"], x.dtype), scalar(call["max"], x.dtype)
    for bound, limit in ((low, ops.maximum), (high, ops.minimum)):
        if bound is not None:
            x = limit(x, settle(reshaped(bound, ())))
    return x


@converts("Gelu")
@rounds_once
def gelu(call: Call, x: Node) -> Node:
    if call.choice("approximate", "none", "tanh") == "none":
        return ops.gelu(x)
    # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel where u is negative.
    slope = 2 * math.sqrt(2 / math.pi)
    return ops.mul(x, ops.sigmoid(ops.mul(x, _plus(_times(ops.mul(x, x), 0.044715 * slope), slope))))


@converts("Dropout", fixed=("training_mode",), refuses="training with a ratio above 0")
def dropout(call: Call, x: Node, ratio: Node | None = None, training: Node | None = None) -> list[Node]:
    trains = training is not None and call.array(training, "training_mode").any()
    if trains and (ratio is None or call.array(ratio, "ratio").any()):
        raise UnsupportedError("training mode is not supported")
    return [x, expand(scalar(1, boolean if call.version >= 10 else x.dtype), shape=x.shape)]
