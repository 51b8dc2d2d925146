"""Special functions, and those that take a float apart."""

from functools import partial

from tensmith.base.errors import UnsupportedError
from tensmith.frontend.aten.call import AtenCall, converts, tensor
from tensmith.frontend.aten.operators.elementwise import arithmetic
from tensmith.ir.graph.node import Node
from tensmith.ops import elementwise as ops
from tensmith.ops import float_parts, gamma, gaussian
from tensmith.ops.bessel import bessel_i
from tensmith.ops.creation import scalar
from tensmith.ops.precision import convert, widen

arithmetic("erfc", gaussian.erfc)
arithmetic("erfinv", gaussian.erfinv)
arithmetic("special_erfcx", gaussian.erfcx)
arithmetic("special_ndtri", gaussian.normal_quantile)
arithmetic("lgamma", gamma.log_gamma)
arithmetic("digamma", gamma.digamma)
arithmetic("hypot", float_parts.hypot)
arithmetic("i0 special_modified_bessel_i0", partial(bessel_i, order=0, scaled=False))
arithmetic("special_i1 special_modified_bessel_i1", partial(bessel_i, order=1, scaled=False))
arithmetic("special_i0e", partial(bessel_i, order=0, scaled=True))
arithmetic("special_i1e", partial(bessel_i, order=1, scaled=True))


@converts("polygamma")
def polygamma(call: AtenCall, order: int, x: Node) -> Node:
    if order > gamma.HIGHEST_ORDER:
        raise UnsupportedError(f"orders above {gamma.HIGHEST_ORDER} are not supported")
    x = convert(x, call.dtype)
    return gamma.polygamma(x, order=order) if order else gamma.digamma(x)


@converts("nextafter")
def next_after(call: AtenCall, x: Node, toward: Node) -> Node:
    return float_parts.next_after(tensor(x, call.dtype), tensor(toward, call.dtype))


@converts("frexp")
def fraction_and_exponent(call: AtenCall, x: Node) -> list[Node]:
    exponent = float_parts.exponent(x)
    return [float_parts.ldexp(x, ops.neg(exponent)), exponent]


@converts("ldexp")
def times_power_of_two(call: AtenCall, x: Node, count: Node) -> Node:
    x = widen(convert(x, call.dtype))
    if not count.dtype.is_float:
        return convert(float_parts.ldexp(x, count), call.dtype)
    return convert(ops.mul(x, ops.power(scalar(2, x.dtype), convert(count, x.dtype))), call.dtype)
