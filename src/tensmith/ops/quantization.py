"""Linear quantisation, in plain forms that the passes can recognise and put on integer instructions.

Scales and zero points broadcast against the values. Integers of fewer than 8 bits are held in 8.
"""

import math

import numpy as np

from tensmith.base.dtypes import DType, float32, int8, int32, uint8
from tensmith.ir.expr import scalar as scalars
from tensmith.ir.expr.formula import Formula, Tensor, compute
from tensmith.ir.expr.scalar import Expr
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.evaluate import Array
from tensmith.ir.graph.node import Node, Op, constant, op
from tensmith.ops.activation import clip
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import (
    FLOATS,
    add,
    cast,
    div,
    elementwise,
    equal,
    maximum,
    minimum,
    mul,
    round_,
    sub,
    where,
)
from tensmith.ops.movement import reshaped, slice_
from tensmith.ops.precision import convert, widen
from tensmith.ops.reduction import reduce

multiply_add = elementwise("multiply_add", FLOATS, scalars.fma)
nearest_integer = elementwise(
    "nearest_integer", FLOATS, lambda x: scalars.cast(scalars.primitive("round", x), int32), int32
)


def _flipped(x: Tensor) -> Formula:
    dtype, top = (uint8, -128) if x.dtype is int8 else (int8, 128)
    return compute(dtype, x.shape, lambda *i: scalars.bitcast(x[i] ^ top, dtype))


flipped = Op("flipped", _flipped, elementwise=True)  # signed bytes plus 128 as unsigned, or the reverse


def centred(q: Node, zero: Node | None) -> Node:
    wide = cast(q, dtype=int32)
    return wide if zero is None else sub(wide, cast(zero, dtype=int32))


def dequantize(q: Node, scale: Node, zero: Node | None) -> Node:
    """The result is float32."""
    return mul(cast(centred(q, zero), dtype=float32), convert(scale, float32))


def saturate(steps: Node, zero: Node | None, dtype: DType, bits: int | None = None) -> Node:
    """Round to the nearest integer, ties to even, then add `zero` and clamp to what `bits` can hold."""
    levels = round_(widen(steps))
    if zero is not None:
        levels = add(levels, convert(zero, levels.dtype))
    span = 1 << (bits or dtype.bits)
    lowest = -span // 2 if dtype.kind == "int" else 0
    levels = clip(levels, scalar(lowest, levels.dtype), scalar(lowest + span - 1, levels.dtype))
    return cast(levels, dtype=dtype)


def quantize_dynamically(x: Node) -> tuple[Node, Node, Node]:
    """`x` as uint8, and the scale and the zero point that just cover its values and 0."""
    axes, zero = tuple(range(x.rank)), scalar(0, x.dtype)
    low = minimum(reshaped(reduce(x, combiner="min", axes=axes), ()), zero)
    high = maximum(reshaped(reduce(x, combiner="max", axes=axes), ()), zero)
    scale = where(equal(low, high), scalar(1, x.dtype), div(sub(high, low), scalar(255, x.dtype)))
    point = saturate(sub(zero, div(low, scale)), None, uint8)
    return saturate(div(x, scale), point, uint8), scale, point


@op
def bit_fields(x: Tensor, *, bits: int, dtype: DType) -> Formula:
    """Field `j` of the byte at `[..., j]`, counting from its low end."""

    def element(*i: Size) -> Expr:
        topmost = x[i] << scalars.expr(8 - bits * (i[-1] + 1), uint8)
        return scalars.bitcast(topmost, dtype) >> 8 - bits

    return compute(dtype, x.shape, element)


def unpacked(packed: Array, bits: int, dtype: DType, shape: tuple[int, ...]) -> Node:
    """A recipe for the integers of `bits` bits that these bytes hold end to end."""
    # Each byte is repeated as a view, so that folding does not see a constant that grows.
    repeated = np.broadcast_to(packed.reshape(-1, 1), (packed.size, 8 // bits))
    fields = reshaped(bit_fields(constant(repeated), bits=bits, dtype=dtype), (repeated.size,))
    if repeated.size != math.prod(shape):
        fields = slice_(fields, axis=0, start=0, count=math.prod(shape))
    return reshaped(fields, shape)


def stored_bits(x: Node) -> int:
    """The width of the type that `x` stands for, which is below its own if it was `unpacked`."""
    source = x
    while len(source.inputs) == 1 and source.op is not bit_fields and source.op is not cast:
        source = source.inputs[0]
    return int(source.attributes["bits"]) if source.op is bit_fields else x.dtype.bits
