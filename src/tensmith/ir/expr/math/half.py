"""Conversions to and from float16 and bfloat16, by bit operations that every CPU has."""

from tensmith.base.dtypes import DType, bfloat16, float32, float64, int32, uint16, uint32
from tensmith.ir.expr.math.floats import from_bits, sign_bit, to_bits
from tensmith.ir.expr.scalar import Expr, bitcast, cast, not_equal, select, smaller

_REBIAS = (127 - 15) << 23  # from float16's exponent to float32's


def widen_half(x: Expr) -> Expr:
    """The same value as a float32."""
    bits = cast(bitcast(x, uint16), uint32)
    if x.dtype is bfloat16:
        return from_bits(bits << 16)
    magnitude = cast(bits & 0x7FFF, int32)
    normal = (magnitude << 13) + _REBIAS
    value = from_bits(select(magnitude < 0x7C00, normal, normal + _REBIAS))
    value = select(magnitude < 0x0400, cast(magnitude, float32) * 2.0**-24, value)
    return from_bits(to_bits(value) | (bits & 0x8000) << 16)


def narrow_to_half(x: Expr, dtype: DType) -> Expr:
    """The nearest float16 or bfloat16 to a value of any type, with ties to even."""
    x = _to_float32_rounding_to_odd(x)
    bits = _bfloat16_bits(x) if dtype is bfloat16 else _float16_bits(x)
    return bitcast(cast(bits, uint16), dtype)


def _bfloat16_bits(x: Expr) -> Expr:
    return select(not_equal(x, x), to_bits(x) >> 16 | 0x0040, _drop_bits(to_bits(x), 16))


def _float16_bits(x: Expr) -> Expr:
    magnitude = abs(x)
    normal = _drop_bits(to_bits(smaller(magnitude, 65536.0)) - _REBIAS, 13)
    subnormal = to_bits(magnitude + 0.5) & 0x07FF  # an ulp of 0.5 is the smallest float16
    bits = select(not_equal(x, x), 0x7E00, select(magnitude < 2.0**-14, subnormal, normal))
    return bits | sign_bit(x) >> 16


def _drop_bits(bits: Expr, count: int) -> Expr:
    """Shift right, rounding to nearest with ties to even."""
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count


def _to_float32_rounding_to_odd(x: Expr) -> Expr:
    """Setting the last bit of an inexact result keeps a second rounding from mistaking it for a tie."""
    if x.dtype is float32 or x.dtype.bits < 32:
        return cast(x, float32)
    if x.dtype.is_integer and x.dtype.bits == 64:
        odd = (x | (x & 0x7FF) + 0x7FF) >> 11 << 11
        x = select(abs(cast(x, float64)) < 2.0**53, x, odd)
    x = cast(x, float64)
    nearest = cast(x, float32)
    back = cast(nearest, float64)
    truncated = to_bits(nearest) - cast(abs(x) < abs(back), uint32)
    return from_bits(truncated | cast(not_equal(x, back), uint32))
