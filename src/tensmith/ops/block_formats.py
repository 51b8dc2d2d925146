"""GGUF's quantised blocks. Each decoder takes the bytes as `[blocks, bytes]` and gives float32 rows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tensmith.base.dtypes import float16, float32, int8, int32, uint8, uint16
from tensmith.ir.graph.node import Node, constant
from tensmith.ops.bits import reinterpret, shift
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import add, bitwise_and, bitwise_or, mul, sub
from tensmith.ops.indexing import gather
from tensmith.ops.movement import concat, repeat, reshaped, sliced
from tensmith.ops.precision import convert

_CURVE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FLOAT4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # doubled, as its scales are halved


@dataclass(frozen=True)
class BlockFormat:
    elements: int
    size: int  # bytes
    decode: Callable[[Node], Node]


def _joined(low: Node, high: Node, bits: int) -> Node:
    return bitwise_or(low, shift(high, scalar(bits, high.dtype), left=True))


def _half(x: Node, at: int) -> Node:
    low, high = (convert(sliced(x, 1, at + j, 1), uint16) for j in range(2))
    return convert(reinterpret(_joined(low, high, 8), float16), float32)


def _fields(x: Node, at: int, size: int, bits: int, run: int) -> Node:
    """Each `run` of bytes gives all of its lowest fields, then all of the next, and so on."""
    runs = reshaped(sliced(x, 1, at, size), (x.shape[0], size // run, 1, run))
    moved = shift(runs, constant(np.arange(0, 8, bits).reshape(-1, 1), uint8), left=False)
    return reshaped(bitwise_and(moved, scalar((1 << bits) - 1, uint8)), (x.shape[0], size * 8 // bits))


def _times(scale: Node, codes: Node, zero: int = 0, times: int = 1) -> Node:
    """`scale * (codes - zero)`, with each result repeated."""
    return repeat(mul(scale, sub(convert(codes, float32), scalar(zero, float32))), axis=1, times=times)


def _looked_up(table: tuple[float, ...], codes: Node) -> Node:
    return gather(constant(table, float32), convert(codes, int32), axis=0)


def _nibbles(x: Node, at: int) -> Node:
    return _fields(x, at, 16, 4, 16)


def _fives(x: Node, at: int) -> Node:
    return _joined(_nibbles(x, at + 4), _fields(x, at, 4, 1, 1), 4)


def _signed(x: Node, at: int, size: int) -> Node:
    return reinterpret(sliced(x, 1, at, size), int8)


def _mxfp4(x: Node) -> Node:
    powers = tuple(2.0 ** (exponent - 128) for exponent in range(256))
    return mul(_looked_up(powers, sliced(x, 1, 0, 1)), _looked_up(_FLOAT4, _nibbles(x, 1)))


def _two_levels(x: Node, at: int, factors: Node, codes: Node) -> Node:
    """`factors` holds a scale for each part of a block, and then a minimum for each."""
    parts = factors.shape[1] // 2
    assert isinstance(parts, int)
    scales, floors = (
        _times(_half(x, at + 2 * j), sliced(factors, 1, j * parts, parts), 0, 256 // parts) for j in range(2)
    )
    return sub(_times(scales, codes), floors)


def _sixes(x: Node) -> Node:
    """Sixteen factors of 6 bits, in 12 bytes."""
    first, low = sliced(x, 1, 4, 8), _fields(x, 12, 4, 4, 4)
    whole = bitwise_and(first, scalar(63, uint8))
    split = _joined(low, shift(first, scalar(6, uint8), left=False), 4)
    return concat(*(sliced(each, 1, start, 4) for start in (0, 4) for each in (whole, split)), axis=1)


def _q3_k(x: Node) -> Node:
    factors = _joined(_fields(x, 96, 8, 4, 8), _fields(x, 104, 4, 2, 4), 4)
    codes = _joined(_fields(x, 32, 64, 2, 32), _fields(x, 0, 32, 1, 32), 2)
    return _times(_times(_half(x, 108), factors, 32, 16), codes, 4)


def _q5_k(x: Node) -> Node:
    return _two_levels(x, 0, _sixes(x), _joined(_fields(x, 48, 128, 4, 32), _fields(x, 16, 32, 1, 32), 4))


def _q6_k(x: Node) -> Node:
    codes = _joined(_fields(x, 0, 128, 4, 64), _fields(x, 128, 64, 2, 32), 4)
    return _times(_times(_half(x, 208), _signed(x, 192, 16), 0, 16), codes, 32)


FORMATS = {
    "q4_0": BlockFormat(32, 18, lambda x: _times(_half(x, 0), _nibbles(x, 2), 8)),
    "q4_1": BlockFormat(32, 20, lambda x: add(_times(_half(x, 0), _nibbles(x, 4)), _half(x, 2))),
    "q5_0": BlockFormat(32, 22, lambda x: _times(_half(x, 0), _fives(x, 2), 16)),
    "q5_1": BlockFormat(32, 24, lambda x: add(_times(_half(x, 0), _fives(x, 4)), _half(x, 2))),
    "q8_0": BlockFormat(32, 34, lambda x: _times(_half(x, 0), _signed(x, 2, 32))),
    "iq4_nl": BlockFormat(32, 18, lambda x: mul(_half(x, 0), _looked_up(_CURVE, _nibbles(x, 2)))),
    "mxfp4": BlockFormat(32, 17, _mxfp4),
    "q2_k": BlockFormat(256, 84, lambda x: _two_levels(x, 80, _nibbles(x, 0), _fields(x, 16, 64, 2, 32))),
    "q3_k": BlockFormat(256, 110, _q3_k),
    "q4_k": BlockFormat(256, 144, lambda x: _two_levels(x, 0, _sixes(x), _fields(x, 16, 128, 4, 32))),
    "q5_k": BlockFormat(256, 176, _q5_k),
    "q6_k": BlockFormat(256, 210, _q6_k),
}
