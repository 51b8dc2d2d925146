"""The discrete Fourier transform. A signal is `[..., samples, parts]`, with one part if real, or two.

It is a matrix product, in float64. A long one of a fixed, composite length is split into two shorter ones.
Any other long or symbolic length goes to `fft`.
"""

import math

from tensmith.base.dtypes import float64
from tensmith.ir.expr.formula import Formula, Tensor, compute
from tensmith.ir.expr.scalar import equal, select
from tensmith.ir.expr.size import Size, at_most, maximum, product
from tensmith.ir.graph.node import Node, op, require_at_most
from tensmith.ops.creation import iota, scalar
from tensmith.ops.elementwise import FLOATS, cos, div, elementwise, mul, sin, sub
from tensmith.ops.fft import fft
from tensmith.ops.movement import concat, pad_axis, reshaped, sliced, transpose
from tensmith.ops.precision import convert
from tensmith.ops.products import matmul
from tensmith.ops.reduction import total

_LONGEST_PRODUCT = 64  # beyond this, two passes cost less than one
_LARGEST_FACTOR = 1 << 12
_LONGEST_PRIME = 128  # beyond this, a product costs more than `fft`


@op
def _powers(roots: Tensor, *, rows: Size, columns: Size, parts: Size, results: Size) -> Formula:
    """`[rows, parts, columns, results]`: the root numbered `row * column`, as a real matrix."""
    period = maximum(roots.shape[0], 1)
    return compute(
        roots.dtype, (rows, parts, columns, results), lambda j, p, k, q: roots[j * k % period, p, q]
    )


def _roots(length: Size, sign: int) -> Node:
    """Each root of unity as the 2 by 2 matrix that multiplies a row of real and imaginary parts by it."""
    turns = _angle(iota(count=length, dtype=float64), scalar(length, float64), sign=sign)
    angles = reshaped(turns, (length, 1))
    parts = (cos(angles), sin(angles), sub(scalar(0, float64), sin(angles)), cos(angles))
    return reshaped(concat(*parts, axis=1), (length, 2, 2))


_angle = elementwise("angle", FLOATS, lambda k, n, sign: k / n * (sign * 2 * math.pi))
_mirrored = elementwise(
    "mirrored", FLOATS, lambda k, n, d: select(equal(k, 0) | equal(2 * k, n), 1 / d, 2 / d)
)


def _factor(length: Size) -> int:
    if not isinstance(length, int) or length <= _LONGEST_PRODUCT:
        return 1
    return next(n for n in range(min(math.isqrt(length), _LARGEST_FACTOR), 0, -1) if length % n == 0)


def _transform(x: Node, bins: Size, sign: int) -> Node:
    *outer, length, parts = x.shape
    first = _factor(length)
    if first == 1 and not at_most(length, _LONGEST_PRIME):
        spectra = fft(reshaped(x, (product(outer), length, parts)), bins=bins, sign=sign)
        return reshaped(spectra, (*outer, bins, 2))
    roots = _roots(length, sign)
    if first == 1:
        matrix = _powers(roots, rows=length, columns=bins, parts=parts, results=2)
        rows = reshaped(x, (product(outer), length * parts))
        return reshaped(matmul(rows, reshaped(matrix, (length * parts, 2 * bins))), (*outer, bins, 2))
    # Cooley and Tukey: transform down the columns, turn each element, then transform along the rows.
    second, count, swap = length // first, product(outer), (0, 2, 1, 3)
    columns = _transform(transpose(reshaped(x, (count, first, second, parts)), order=swap), first, sign)
    turns = transpose(_powers(roots, rows=second, columns=first, parts=2, results=2), order=swap)
    turned = reshaped(total(mul(reshaped(columns, (*columns.shape, 1)), turns), (3,)), columns.shape)
    whole = transpose(_transform(transpose(turned, order=swap), second, sign), order=swap)
    return sliced(reshaped(whole, (*outer, length, 2)), len(outer), 0, bins)


def _fitted(x: Node, length: Size) -> Node:
    axis = x.rank - 2
    return pad_axis(convert(x, float64), scalar(0, float64), axis, 0, length - x.shape[axis])


def dft(x: Node, length: Size, *, inverse: bool, onesided: bool, scaled: bool = True) -> Node:
    """`x` is cut or padded to `length`. One side of a real signal's spectrum stands for both.

    If `scaled`, the inverse divides by the length.
    """
    half, axis, count = length // 2 + 1, x.rank - 2, scalar(length, float64)
    if not inverse:
        return convert(_transform(_fitted(x, length), half if onesided else length, -1), x.dtype)
    divisor = count if scaled else scalar(1, float64)
    if not onesided:
        return convert(div(_transform(_fitted(x, length), length, 1), divisor), x.dtype)
    weights = reshaped(_mirrored(iota(count=half, dtype=float64), count, divisor), (half, 1))
    signal = _transform(_fitted(mul(_fitted(x, half), weights), length), length, 1)
    return convert(sliced(signal, axis + 1, 0, 1), x.dtype)


@op
def frames(x: Tensor, *, length: Size, step: Size) -> Formula:
    """From `[batch, samples, parts]` to `[batch, frames, length, parts]`."""
    batch, samples, parts = x.shape
    require_at_most(1, step, "the step between frames is {}", step)
    require_at_most(length, samples, "a frame of {} samples does not fit a signal of {}", length, samples)
    count = (samples - length) // maximum(step, 1) + 1
    return compute(x.dtype, (batch, count, length, parts), lambda n, f, j, p: x[n, f * step + j, p])
