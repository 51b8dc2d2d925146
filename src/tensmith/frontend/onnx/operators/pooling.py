"""Pooling."""

from tensmith.compiler.ops.movement import channels_first, channels_last
from tensmith.compiler.ops.windows import pool
from tensmith.frontend.onnx.call import Call
from tensmith.frontend.onnx.operators.windows import read_windows
from tensmith.frontend.onnx.registry import converts
from tensmith.ir.graph.node import Node


@converts("MaxPool")
def max_pool(call: Call, x: Node) -> Node:
    windows, _ = read_windows(call, x, call["kernel_shape"])
    return channels_first(pool(channels_last(x), combiner="max", windows=windows))
