"""Dot products of low-precision numbers that are packed into 32-bit lanes."""

from dataclasses import dataclass

from tensmith.base.dtypes import DType, bfloat16, float32, int8, int16, int32, uint8, uint32
from tensmith.ir.expr.scalar import Expr, Operand, bitcast, fma, primitive


@dataclass(frozen=True)
class Dot:
    """Adds to each lane of a total the products of the numbers in the same lane of two words.

    The words travel in the total's type.
    """

    name: str
    left: DType
    right: DType
    total: DType
    in_halves: bool = False  # each pair of products goes to its own half of the lane, and those sums wrap

    @property
    def length(self) -> int:
        """Numbers in a lane."""
        return self.total.itemsize // self.left.itemsize

    def __repr__(self) -> str:
        return self.name

    def __call__(self, left: Expr, right: Expr, total: Expr) -> Expr:
        return primitive(self.name, left, right, total)

    def spelled_out(self, left: Expr, right: Expr, total: Expr) -> Expr:
        """The same, for a CPU with no instruction for it."""
        if self.in_halves:
            terms = [_part(left, self.left, at) * _part(right, self.right, at) for at in range(self.length)]
            return (total + terms[0] + terms[1] & 0xFFFF) | (total >> 16) + terms[2] + terms[3] << 16
        for place in range(self.length):
            total = fma(_part(left, self.left, place), _part(right, self.right, place), total)
        return total


def _part(word: Expr, dtype: DType, place: int) -> Expr:
    if dtype is bfloat16:
        return bitcast(bitcast(word, uint32) >> 16 * place << 16, float32)
    if dtype.kind == "uint":
        return word >> dtype.bits * place & dtype.limits[1]
    return word << 32 - dtype.bits * (place + 1) >> 32 - dtype.bits


INT16_PAIRS = Dot("dot_int16", int16, int16, int32)
MIXED_BYTES = Dot("dot_uint8_int8", uint8, int8, int32)
SIGNED_BYTES = Dot("dot_int8", int8, int8, int32)
BFLOAT16_PAIRS = Dot("dot_bfloat16", bfloat16, bfloat16, float32)
# Exact only while each pair of products fits in int16. `joined_halves` finishes its totals.
BYTE_PAIRS = Dot("dot_byte_pairs", uint8, int8, int32, in_halves=True)
DOTS = {dot.name: dot for dot in (MIXED_BYTES, SIGNED_BYTES, INT16_PAIRS, BFLOAT16_PAIRS, BYTE_PAIRS)}


def joined_halves(halves: Expr, total: Operand = 0) -> Expr:
    """`total`, plus the two int16 in each lane."""
    return primitive(INT16_PAIRS.name, halves, 0x0001_0001, total)
