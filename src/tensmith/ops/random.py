"""Random tensors. A routine draws one key each time that it runs, and each element is a hash of that."""

import math

import numpy as np

from tensmith.base.dtypes import DType, bfloat16, float64, int64, uint64
from tensmith.ir.expr.formula import Formula, Tensor, compute
from tensmith.ir.expr.index import Shape, flatten
from tensmith.ir.expr.scalar import Expr, cast, expr, primitive
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import Node, op
from tensmith.ir.graph.types import TensorType
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import FLOATS, add, elementwise, mul
from tensmith.ops.movement import reshaped, sliced
from tensmith.ops.precision import convert
from tensmith.ops.routine import Loops, routine
from tensmith.runtime.abi import Context

_STEP = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio


def _mixed(x: Expr) -> Expr:
    """The finaliser of SplitMix64."""
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@routine(lambda seed, stream: TensorType(uint64, ()))
def draw(kernel: Loops, node: Node) -> None:
    """A new key. With a `seed`, the keys repeat from each load. `stream` only keeps two nodes apart."""
    state, seed = kernel.context.view(uint64), node.attributes["seed"]
    with kernel.task_loop(1):
        count = state[Context.DRAWS] + 1
        state[Context.DRAWS] = count
        start = state[Context.ENTROPY] if seed is None else expr(seed % 2**64, uint64)
        kernel.output[0] = _mixed(_mixed(start) + count * _STEP)


@op
def unit_interval(key: Tensor, *, shape: Shape, bits: int) -> Formula:
    """Multiples of `2 ** -bits`, from 0 up to 1, which is left out."""

    def element(*i: Size) -> Expr:
        word = _mixed(key[()] + expr(flatten(i, shape) + 1, uint64) * _STEP)
        return cast(cast(word >> 64 - bits, int64), float64) * 2.0**-bits

    return compute(float64, shape, element)


def uniform(key: Node, shape: Shape, dtype: DType, low: float = 0, high: float = 1) -> Node:
    """It takes no more bits than `dtype` holds, so rounding cannot carry 1 into the unit interval."""
    unit = unit_interval(key, shape=shape, bits=8 if dtype is bfloat16 else 1 + np.finfo(dtype.numpy).nmant)
    return convert(add(mul(unit, scalar(high - low, float64)), scalar(low, float64)), dtype)


_box_muller = elementwise(
    "box_muller",
    FLOATS,
    lambda u, v: primitive("sqrt", primitive("log", 1 - u) * -2) * primitive("cos", v * (2 * math.pi)),
)


def normal(key: Node, shape: Shape, dtype: DType, mean: float = 0, deviation: float = 1) -> Node:
    wide = dtype.arithmetic
    pair = uniform(key, (2, *shape), wide)
    unit = _box_muller(*(reshaped(sliced(pair, 0, j, 1), shape) for j in range(2)))
    return convert(add(mul(unit, scalar(deviation, wide)), scalar(mean, wide)), dtype)
