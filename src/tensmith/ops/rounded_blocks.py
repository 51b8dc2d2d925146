"""Quantises rows to integers, block by block, in the order in which a quantised weight's codes unpack.

A 32-bit word of codes unpacks, by one shift and one mask each, into *planes*: words that a dot product takes.
Plane `p` holds the word's codes `p`, `p + planes` and so on.
"""

import math
from dataclasses import dataclass

from tensmith.base.dtypes import DType, float32, int8, int16, int32
from tensmith.ir.expr.dots import Dot
from tensmith.ir.expr.formula import Tensor
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import Const, bitcast, cast, larger, primitive, shuffle
from tensmith.ir.expr.size import atom_of, product, variable
from tensmith.ir.graph.node import Node
from tensmith.ir.graph.types import TensorType
from tensmith.ir.schedule.lanes import Lanes, across_lanes
from tensmith.ops.linear import GROUP, Coding
from tensmith.ops.routine import Loops, routine

_LEAST_PEAK = 2.0**-100  # keeps a block's reciprocal scale finite


@dataclass(frozen=True)
class Rounding:
    """A rounded block is `words` of integers, then their scale, then their scaled sum times `factor`."""

    size: int
    dtype: DType
    planes: int
    factor: int  # minus the zero point, so that one multiply-add applies both it and the scale

    @staticmethod
    def suiting(coding: Coding, dot: Dot) -> "Rounding":
        dtype = int8 if dot.length == 4 else int16
        factor = -1 if coding.has_zeros or coding.has_minimums else signed_shift(coding, dot) - coding.middle
        return Rounding(math.gcd(coding.block, GROUP), dtype, dtype.bits // coding.low_bits, factor)

    @property
    def words(self) -> int:
        return self.size * self.dtype.itemsize // 4

    @property
    def pitch(self) -> int:
        return self.words + 2


def signed_shift(coding: Coding, dot: Dot) -> int:
    """What to take from each code to fit it in the dot product's type."""
    return coding.middle if dot.left is int8 and coding.bits == 8 else 0


def words_before_overflow(coding: Coding) -> int:
    """How many pairs of products of these codes and rounded bytes surely fit in int16."""
    return int(int16.limits[1] // (2 * int8.limits[1] * (2 * coding.middle - 1)))


def _rounded_type(x: Tensor, *, rounding: Rounding) -> TensorType:
    return TensorType(int32, (*x.shape[:-1], x.shape[-1] // rounding.size, rounding.pitch))


@routine(_rounded_type)
def round_blocks(kernel: Loops, node: Node) -> None:
    """A block that holds a NaN or an infinity gets a scale that is one."""
    b, (x,), rounding = kernel.b, node.inputs, node.attributes["rounding"]
    size, top, planes = rounding.size, rounding.dtype.limits[1], rounding.planes
    length, k, blocks = 4 // rounding.dtype.itemsize, variable("k", x.shape[-1]), node.shape[-2]
    order = [
        first + place * planes + plane
        for first in range(0, size, planes * length)
        for plane in range(planes)
        for place in range(length)
    ]
    with kernel.task_loop(product(x.shape[:-1])) as row, b.loop(blocks, "block") as block:
        values = kernel.read(x, (*unflatten(row, x.shape[:-1]), k), Lanes(atom_of(k), block * size, size))
        # As integers, magnitudes are in the same order, and NaN is above them all.
        peak = across_lanes("max", bitcast(abs(values), int32))
        peak = b.let(bitcast(larger(peak, bitcast(Const(_LEAST_PEAK, float32), int32)), float32), "peak")
        levels = b.let(cast(primitive("round", values * (top / peak)), int32), "levels")
        record, scale = kernel.output.shifted((row * blocks + block) * rounding.pitch), peak * (1 / top)
        record.view(rounding.dtype).store(0, shuffle(order, cast(levels, rounding.dtype)))
        total = cast(across_lanes("sum", levels) * rounding.factor, float32)
        record.view(float32)[rounding.words] = scale
        record.view(float32)[rounding.words + 1] = scale * total
