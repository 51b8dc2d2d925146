"""Measures and rounds vectors of floats, anywhere in float32's range."""

from collections.abc import Callable

from tensmith.backends.cpu.kernels.rounded.formats import NORM_SHARE
from tensmith.base.dtypes import float32, int32
from tensmith.ir.expr.math.floats import integer_shift
from tensmith.ir.expr.scalar import Const, Expr, bitcast, fma, larger, primitive, select
from tensmith.ir.expr.size import Size
from tensmith.ir.loop.builder import Builder
from tensmith.ir.schedule.lanes import across_lanes

LEAST_SCALE = 2.0**-119  # keeps finite a factor of up to 256 over it
SAFE_SQUARES = 2.0**-80, 2.0**100  # a sum beyond these may have lost terms, or overflowed
RESCALES = 2.0**90, 2.0**-72  # which bring any such numbers back into range


def magnitude(value: Expr) -> Expr:
    """As integers, magnitudes are in the same order, and NaN is above them all."""
    return bitcast(abs(value), int32)


def norm_of(b: Builder, squares: Expr, vectors: Size, load: Callable[[Size], Expr]) -> Expr:
    """`NORM_SHARE` of some vectors' norm. Their sum of `squares` is taken again if it is out of range."""
    squares = b.let(squares, "squares")
    norm = b.cell(primitive("sqrt", squares) * NORM_SHARE, "norm")
    with b.if_((squares < SAFE_SQUARES[0]) | (squares > SAFE_SQUARES[1])):
        rescale = b.let(select(squares < 1, Const(RESCALES[0], float32), RESCALES[1]))
        total = b.cell(Const(0, float32, load(0).lanes), "total")
        with b.loop(vectors, "v") as vector:
            value = b.let(load(vector) * rescale)
            total.value = fma(value, value, total.value)
        norm.value = primitive("sqrt", across_lanes("sum", total.value)) * NORM_SHARE / rescale
    return norm.value


def as_scale(b: Builder, size: Expr) -> Expr:
    """Safe to divide by. An infinity becomes NaN, which no activation hides."""
    size = b.let(size)
    return b.let(larger(size + (size - size), LEAST_SCALE), "scale")


def rounded(value: Expr, factor: Expr, zero: int = 0) -> Expr:
    """Words whose low 16 bits are the integer nearest to `value * factor + zero`."""
    return bitcast(fma(value, factor, integer_shift(value) + zero), int32)
