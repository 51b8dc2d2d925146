"""Conversions between numbers and the bytes that hold a `ByteType`, by bit operations that every CPU has."""

from tensmith.base.byte_types import ByteType, float8_e8m0fnu
from tensmith.base.dtypes import float32, float64, int8, int32, int64, uint8
from tensmith.ir.expr.scalar import Expr, bitcast, cast, equal, larger, primitive, select, smaller
from tensmith.ir.graph.node import Node
from tensmith.ops.elementwise import FLOATS, INTEGERS, elementwise
from tensmith.ops.precision import as_float, convert, widen

_LAYOUTS = {float32: (int32, 23, 127), float64: (int64, 52, 1023)}  # the bits' type, the mantissa, the bias
_INFINITY, _NAN = 0x7F800000, 0x7FC00000  # in float32
# What each mode adds to the bits of a float64 before its mantissa is dropped.
ROUND_MODES = {"up": (1 << 52) - 1, "down": 0, "nearest": 1 << 51}


def _decode_float(byte: Expr, *, form: ByteType) -> Expr:
    code, sign = cast(byte, int32), 1 << form.width - 1
    if form is float8_e8m0fnu:  # its smallest value is subnormal in float32
        return bitcast(select(code > form.largest, _NAN, larger(code << 23, 1 << 22)), float32)
    magnitude = code & sign - 1
    normal = (magnitude << 23 - form.mantissa) + (127 - form.bias << 23)
    subnormal = bitcast(cast(magnitude, float32) * 2.0 ** (1 - form.bias - form.mantissa), int32)
    bits = select(magnitude < 1 << form.mantissa, subnormal, normal)
    bits = select(equal(code, sign) if form.nan == sign else magnitude > form.largest, _NAN, bits)
    if form.infinity is not None:
        bits = select(equal(magnitude, form.infinity), _INFINITY, bits)
    return bitcast(select(equal(code & sign, 0), bits, bits | -(1 << 31)), float32)


def _encode_float(x: Expr, *, form: ByteType, saturate: bool) -> Expr:
    """Rounds once, to the nearest and ties to even."""
    integer, mantissa, bias = _LAYOUTS[x.dtype]
    bits, sign, dropped = bitcast(x, integer), 1 << form.width - 1, mantissa - form.mantissa
    infinity, least_normal = 2 * bias + 1 << mantissa, bias + 1 - form.bias << mantissa
    unsigned = bits & int(integer.limits[1])
    is_nan, magnitude = unsigned > infinity, smaller(unsigned, infinity)
    rounded = magnitude + ((1 << dropped - 1) - 1) + (magnitude >> dropped & 1) >> dropped
    steps = bitcast(smaller(magnitude, least_normal), x.dtype) * 2.0 ** (form.bias + form.mantissa - 1)
    subnormal = cast(cast(primitive("round", steps), int32), integer)
    code = select(magnitude < least_normal, subnormal, rounded - (bias - form.bias << form.mantissa))
    beyond = form.largest if saturate else form.infinity or form.nan or form.largest
    code, negative = select(code > form.largest, beyond, code), bits < 0
    code = select(is_nan, form.nan or 0, code)
    if form.nan is None:  # as in ONNX's tests, a NaN becomes the zero of the other sign
        negative ^= is_nan
    elif form.nan == sign:
        negative &= code > 0
    return cast(select(negative, code | sign, code), uint8)


def _encode_power(x: Expr, *, saturate: bool, round_mode: str) -> Expr:
    """From float64, in which every value of e8m0 is normal. The sign is ignored."""
    offset, largest = 1023 - float8_e8m0fnu.bias, float8_e8m0fnu.largest
    magnitude = bitcast(x, int64) & (1 << 63) - 1
    clamped = smaller(larger(magnitude, offset << 52), offset + largest << 52)
    fits = magnitude <= 0x7FF << 52 if saturate else equal(magnitude, clamped)
    return cast(select(fits, (clamped + ROUND_MODES[round_mode] >> 52) - offset, largest + 1), uint8)


def _nearest_integer(x: Expr, *, form: ByteType) -> Expr:
    """Ties round away from 0, as in ONNX Runtime. Out of range is undefined, and ONNX's tests want 0."""
    lowest = -(1 << form.width - 1) if form.kind == "int" else 0
    fits = (x > lowest - 0.5) & (x < lowest + (1 << form.width) - 0.5)
    return cast(select(fits, select(x < 0, x - 0.5, x + 0.5), 0), int32)


def _low_bits(x: Expr, *, width: int) -> Expr:
    return x << 8 - width >> 8 - width


_decoded = elementwise("decode_float", INTEGERS, _decode_float, float32)
_encoded = elementwise("encode_float", FLOATS, _encode_float, uint8)
_encoded_power = elementwise("encode_power", FLOATS, _encode_power, uint8)
_nearest = elementwise("nearest_small_integer", FLOATS, _nearest_integer, int32)
low_bits = elementwise("low_bits", INTEGERS, _low_bits)  # of a byte. A signed one's sign is extended


def decode(codes: Node, form: ByteType) -> Node:
    """The floats that these bytes stand for, as float32, which holds every one."""
    return _decoded(codes, form=form)


def encode(x: Node, form: ByteType, saturate: bool = True, round_mode: str = "up") -> Node:
    """Numbers as the bytes of a float. What is out of range is clamped, or else an infinity or NaN."""
    if form is float8_e8m0fnu:
        return _encoded_power(convert(x, float64), saturate=saturate, round_mode=round_mode)
    return _encoded(widen(as_float(x)), form=form, saturate=saturate)


def wrap(x: Node, form: ByteType) -> Node:
    """Numbers as integers of a few bits, held in 8. An integer loses its higher bits."""
    whole = _nearest(convert(x, float64), form=form) if x.dtype.is_float else x
    return low_bits(convert(whole, int8 if form.kind == "int" else uint8), width=form.width)
