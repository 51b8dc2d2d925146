"""Complex tensors, as pairs of real ones, and the Fourier transforms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tensmith.base.dtypes import boolean, float64
from tensmith.base.errors import UnsupportedError
from tensmith.frontend.aten.call import AtenCall, converter_of, converts_complex, tensor
from tensmith.frontend.aten.operators.elementwise import atan2, common_type
from tensmith.frontend.aten.pairs import Complex, as_complex, joined, parted
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import Node
from tensmith.ops import elementwise as ops
from tensmith.ops.creation import scalar
from tensmith.ops.float_parts import hypot
from tensmith.ops.fourier import dft
from tensmith.ops.movement import moved, reshaped
from tensmith.ops.precision import convert
from tensmith.ops.products import any_matmul

# For what is linear over the reals, the places of the arguments that hold values, and not sizes or positions.
_BY_PARTS = {
    (0,): "alias clone detach lift_fresh lift_fresh_copy view.default _unsafe_view squeeze unsqueeze permute "
    "expand repeat flip cat slice select split_with_sizes diagonal unfold index index_select gather neg sum "
    "mean cumsum scalar_tensor reflection_pad1d",
    (0, 1): "slice_scatter select_scatter diagonal_scatter full_like copy fill",
    (0, 2): "constant_pad_nd index_put",
    (1,): "full",
    (1, 2): "where",
}


def _by_parts(places: Sequence[int]) -> Callable[..., Any]:
    def converter(call: AtenCall, *arguments: Any, **options: Any) -> Any:
        def part(value: Any, name: str) -> Any:
            if isinstance(value, list | tuple):
                return [part(each, name) for each in value]
            return getattr(as_complex(value, call.dtype), name)

        plain = converter_of(call.node.target)
        assert plain is not None
        real, imag = (
            plain(call, *(part(x, name) if n in places else x for n, x in enumerate(arguments)), **options)
            for name in ("real", "imag")
        )
        return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)

    return converter


for _places, _names in _BY_PARTS.items():
    converts_complex(*_names.split())(_by_parts(_places))


def _each(call: AtenCall, apply: Callable[[Node], Node], z: Any) -> Complex:
    z = as_complex(z, call.dtype)
    return Complex(apply(z.real), apply(z.imag))


def _is_real(value: Any) -> bool:
    return not isinstance(value, Complex | complex)


def _product(call: AtenCall, a: Any, b: Any, times: Callable[[Node, Node], Node]) -> Complex:
    if _is_real(a):
        return _each(call, lambda part: times(tensor(a, call.dtype), part), b)
    if _is_real(b):
        return _each(call, lambda part: times(part, tensor(b, call.dtype)), a)
    a, b = as_complex(a, call.dtype), as_complex(b, call.dtype)
    real = ops.sub(times(a.real, b.real), times(a.imag, b.imag))
    return Complex(real, ops.add(times(a.real, b.imag), times(a.imag, b.real)))


@converts_complex("mul")
def multiply(call: AtenCall, a: Any, b: Any) -> Complex:
    return _product(call, a, b, ops.mul)


@converts_complex("mm.default", "bmm.default", "matmul")
def matmul(call: AtenCall, a: Complex, b: Complex) -> Complex:
    return _product(call, a, b, any_matmul)


@converts_complex("add", "sub")
def add(call: AtenCall, a: Any, b: Any, alpha: Any = 1) -> Complex:
    a, b = (as_complex(z, call.dtype) for z in (a, b if alpha == 1 else multiply(call, b, complex(alpha))))
    apply = ops.add if call.name == "add" else ops.sub
    return Complex(apply(a.real, b.real), apply(a.imag, b.imag))


@converts_complex("div.Tensor", "div.Scalar")
def divide(call: AtenCall, a: Any, b: Any) -> Complex:
    """The divisor is scaled first, lest its square overflow. Zero divides each part."""
    if _is_real(b):
        return _each(call, lambda part: ops.div(part, tensor(b, call.dtype)), a)
    b = as_complex(b, call.dtype)
    length, zero, one = hypot(b.real, b.imag), scalar(0, call.dtype), scalar(1, call.dtype)
    is_zero = ops.equal(length, zero)
    turn = Complex(
        ops.where(is_zero, one, ops.div(b.real, length)),
        ops.where(is_zero, zero, ops.div(ops.neg(b.imag), length)),
    )
    return _each(call, lambda part: ops.div(part, length), multiply(call, a, turn))


@converts_complex("reciprocal")
def reciprocal(call: AtenCall, z: Complex) -> Complex:
    return divide(call, 1, z)


@converts_complex("pow.Tensor_Scalar")
def power(call: AtenCall, z: Any, exponent: Any) -> Complex:
    if exponent != 2:
        raise UnsupportedError("the only power of a complex tensor that is supported is its square")
    return multiply(call, z, z)


@converts_complex("_conj", "_conj_physical", "conj_physical")
def conjugate(call: AtenCall, z: Complex) -> Complex:
    return Complex(z.real, ops.neg(z.imag))


@converts_complex("abs")
def magnitude(call: AtenCall, z: Complex) -> Node:
    return hypot(z.real, z.imag)


@converts_complex("angle")
def angle(call: AtenCall, z: Complex) -> Node:
    return atan2(z.imag, z.real)


@converts_complex("polar")
def polar(call: AtenCall, length: Node, turn: Node) -> Complex:
    return Complex(ops.mul(length, ops.cos(turn)), ops.mul(length, ops.sin(turn)))


@converts_complex("exp")
def exp(call: AtenCall, z: Complex) -> Complex:
    result = polar(call, ops.exp(z.real), z.imag)
    return Complex(result.real, ops.where(ops.equal(z.imag, scalar(0, call.dtype)), z.imag, result.imag))


@converts_complex("log")
def log(call: AtenCall, z: Complex) -> Complex:
    return Complex(ops.log(magnitude(call, z)), angle(call, z))


@converts_complex("eq", "ne")
def compare(call: AtenCall, a: Any, b: Any) -> Node:
    a, b = (as_complex(z, common_type(call.operand(0), call.operand(1))) for z in (a, b))
    same = ops.logical_and(ops.equal(a.real, b.real), ops.equal(a.imag, b.imag))
    return same if call.name == "eq" else ops.logical_not(same)


@converts_complex("_to_copy", "prims.convert_element_type.default")
def to_type(call: AtenCall, z: Any, dtype: object = None) -> Node | Complex:
    if call.example.is_complex():
        return as_complex(z, call.dtype)
    if call.dtype is boolean:
        return ops.logical_or(convert(z.real, boolean), convert(z.imag, boolean))
    return convert(z.real, call.dtype)


@converts_complex("complex")
def from_parts(call: AtenCall, real: Node, imag: Node) -> Complex:
    return Complex(real, imag)


@converts_complex("view_as_real")
def view_as_real(call: AtenCall, z: Complex) -> Node:
    return joined(z)


@converts_complex("view_as_complex")
def view_as_complex(call: AtenCall, x: Node) -> Complex:
    return parted(x)


def _transform(x: Node, axis: int, length: Size, *, inverse: bool, onesided: bool) -> Node:
    """`x` has its parts on one more axis. Neither direction is scaled."""
    y = dft(moved(x, axis, x.rank - 2), length, inverse=inverse, onesided=onesided, scaled=False)
    return moved(y, x.rank - 2, axis)


def _normalized(x: Node, lengths: Sequence[Any], normalization: int) -> Node:
    """By nothing, by the root of the count, or by the count."""
    if not normalization:
        return x
    factor = ops.power(scalar(math.prod(lengths), float64), scalar(-normalization / 2, float64))
    return ops.mul(x, convert(factor, x.dtype))


@converts_complex("_fft_r2c")
def real_transform(
    call: AtenCall, x: Node, axes: Sequence[int], normalization: int, onesided: bool
) -> Complex:
    y = reshaped(x, (*x.shape, 1))
    for axis in reversed(axes):
        y = _transform(y, axis, x.shape[axis], inverse=False, onesided=onesided and axis == axes[-1])
    return parted(_normalized(y, [x.shape[axis] for axis in axes], normalization))


@converts_complex("_fft_c2c")
def transform(call: AtenCall, z: Complex, axes: Sequence[int], normalization: int, forward: bool) -> Complex:
    y = joined(z)
    for axis in reversed(axes):
        y = _transform(y, axis, y.shape[axis], inverse=not forward, onesided=False)
    return parted(_normalized(y, [y.shape[axis] for axis in axes], normalization))


@converts_complex("_fft_c2r")
def transform_to_real(
    call: AtenCall, z: Complex, axes: Sequence[int], normalization: int, last: Size
) -> Node:
    y = joined(z)
    for axis in axes:
        y = _transform(y, axis, call.shape[axis], inverse=True, onesided=axis == axes[-1])
    return _normalized(reshaped(y, call.shape), [call.shape[axis] for axis in axes], normalization)
