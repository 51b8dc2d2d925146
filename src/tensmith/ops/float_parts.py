"""Functions that work on a float's exponent or on its bits."""

import math

from tensmith.base.dtypes import TENSOR_DTYPES, float64, int32, int64
from tensmith.ir.expr.math.floats import clamp, from_bits
from tensmith.ir.expr.scalar import Expr, bitcast, cast, equal, expr, larger, primitive, select
from tensmith.ir.graph.node import Node
from tensmith.ops import elementwise as ops
from tensmith.ops.bits import reinterpret
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import FLOATS, elementwise
from tensmith.ops.precision import convert

_LIFT = 54  # times 2 to this power, a subnormal float64 is normal


def _exponent(x: Expr) -> Expr:
    size = abs(cast(x, float64))
    is_tiny = size < 2.0**-1022
    field = cast(bitcast(select(is_tiny, size * 2.0**_LIFT, size), int64) >> 52, int32)
    return select((size > 0) & (size < math.inf), select(is_tiny, field - _LIFT, field) - 1022, 0)


def _times_power_of_two(x: Expr, count: Expr) -> Expr:
    """In three steps, each of which is a normal float64."""
    result, rest = cast(x, float64), cast(clamp(count, -3000, 3000), int32)
    for left in (3, 2, 1):
        step = rest / left
        result, rest = result * from_bits(cast(step + 1023, int64) << 52), rest - step
    return result


def _hypot(a: Expr, b: Expr) -> Expr:
    """Scaling by a power of two is exact, and keeps the squares in range."""
    is_infinite, is_wide = equal(abs(a), math.inf) | equal(abs(b), math.inf), a.dtype is float64
    a, b = abs(cast(a, float64)), abs(cast(b, float64))
    if not is_wide:
        return select(is_infinite, math.inf, primitive("sqrt", a * a + b * b))
    size, one = larger(a, b), expr(1, float64)
    scale = select(size > 2.0**500, 2.0**-600, select(size < 2.0**-500, 2.0**600, one))
    result = primitive("sqrt", (a * scale) * (a * scale) + (b * scale) * (b * scale)) / scale
    return select(is_infinite, math.inf, result)


exponent = elementwise(
    "exponent", FLOATS, _exponent, int32
)  # the one that goes with a fraction from 1/2 to 1
times_power_of_two = elementwise("times_power_of_two", FLOATS, _times_power_of_two)
hypot = elementwise("hypot", FLOATS, _hypot)


def ldexp(x: Node, count: Node) -> Node:
    """`count` holds integers."""
    return convert(times_power_of_two(convert(x, float64), convert(count, float64)), x.dtype)


def next_after(x: Node, toward: Node) -> Node:
    whole, zero = TENSOR_DTYPES[f"int{x.dtype.bits}"], scalar(0, x.dtype)
    bits, one = reinterpret(x, whole), scalar(1, whole)
    grows = ops.equal(ops.less(x, toward), ops.less(zero, x))
    least = ops.where(ops.less(toward, zero), scalar(whole.limits[0] + 1, whole), one)
    moved = ops.where(ops.equal(x, zero), least, ops.where(grows, ops.add(bits, one), ops.sub(bits, one)))
    result = ops.where(ops.equal(x, toward), toward, reinterpret(moved, x.dtype))
    return ops.where(ops.logical_or(ops.is_nan(x), ops.is_nan(toward)), scalar(math.nan, x.dtype), result)
