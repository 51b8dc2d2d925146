"""The parts of activation functions that the front ends share."""

import math

from tensmith.ir.graph.node import Node
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import add, less, mul, sigmoid, where


def below_zero(x: Node, instead: Node) -> Node:
    return where(less(x, scalar(0, x.dtype)), instead, x)


def tanh_gelu(x: Node) -> Node:
    """(1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel where u is negative."""
    slope = 2 * math.sqrt(2 / math.pi)
    factor = add(mul(mul(x, x), scalar(0.044715 * slope, x.dtype)), scalar(slope, x.dtype))
    return mul(x, sigmoid(mul(x, factor)))
