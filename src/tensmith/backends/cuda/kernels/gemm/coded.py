"""A quantised weight, decoded in registers by the formula of `decode_blocks`, whatever its layout.

The formula reads a byte at a time. Here each byte is picked from the widest aligned vector that holds it,
so the codes of one thread take a load or two.
"""

import math
from collections.abc import Sequence

from tensmith.backends.cuda.gpus import VECTOR_BYTES
from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.gemm.operands import Matrix
from tensmith.backends.cuda.kernels.tensor_cores import reinterpret
from tensmith.base.dtypes import float32, uint8, uint16, uint32
from tensmith.ir.expr.formula import Read, data_indices, walk
from tensmith.ir.expr.index import Index
from tensmith.ir.expr.scalar import (
    Const,
    Expr,
    Primitive,
    SizeValue,
    bitcast,
    cast,
    expr,
    fma,
    operands_first,
    shuffle,
    splat,
    vector,
    with_arguments,
)
from tensmith.ir.expr.size import Size, atom_of, terms, variable
from tensmith.ir.graph.node import Node
from tensmith.ir.schedule.lanes import SCALAR, Lanes
from tensmith.ir.schedule.lowering import Lowering, bind_axes
from tensmith.ops.linear import Coding, decode_blocks

_MOST_CODES = 32
_INTEGER_FLOAT = 1 << 23  # in the float32 of this size, the mantissa's last bit is worth 1


class CodedWeight(Matrix):
    """Its lines start at the row `first` of the codes."""

    dtype, is_stored = float32, False

    def __init__(self, kernel: GpuBuilder, parts: Sequence[Node], coding: Coding, first: Size = 0) -> None:
        self._kernel, self._parts, self._first = kernel, parts, first
        self.width = math.gcd(coding.block, VECTOR_BYTES if coding.bits == 8 else _MOST_CODES)
        formula = decode_blocks(*parts, coding=coding).definition
        self._axes, self._level, self._scale = formula.axes, _with_quick_casts(formula.body), expr(1, float32)
        match self._level:
            case Primitive(name="mul", arguments=(level, scale)) if self._is_shared(scale):
                self._level, self._scale = level, scale

    def read(self, line: Size, term: Size, width: int) -> Expr:
        levels, scale = self.levels(line, term, width)
        return levels * scale

    def levels(self, line: Size, term: Size, width: int) -> tuple[Expr, Expr]:
        """Elements, less any scale that they share, and that scale."""
        loaded: dict[tuple[int, Index], Expr] = {}

        def read(slot: int, index: Index, _: Lanes) -> Expr:
            node, (*row, place) = self._parts[slot], index
            steps = dict(terms(place))
            constant = steps.pop((), 0)
            count = math.gcd(VECTOR_BYTES, *steps.values(), *(step for _, step in terms(node.shape[-1])))
            if node.dtype is not uint8 or count == 1:
                return self._kernel.read(node, index, SCALAR)
            byte = constant % count
            if (key := (slot, (*row, place - byte))) not in loaded:
                axis = variable("byte", node.shape[-1])
                stored = self._kernel.read(node, (*row, axis), Lanes(atom_of(axis), place - byte, count))
                loaded[key] = reinterpret(splat(stored, count), uint16 if count == 2 else uint32)
            words = loaded[key]
            return cast((shuffle([byte // 4], words) if words.lanes > 1 else words) >> byte % 4 * 8, uint8)

        def value(part: Expr, at: int) -> Expr:
            return lowering.part(part, bind_axes(self._axes, (self._first + line, term + at)), SCALAR, {})

        lowering = Lowering(self._kernel.b, read, _never_fails)
        levels = [value(self._level, at) for at in range(width)]
        return vector(levels) if width > 1 else levels[0], value(self._scale, 0)

    def _is_shared(self, factor: Expr) -> bool:
        """By all the elements of a vector."""
        sizes = [size for part in walk(factor) if isinstance(part, Read) for size in part.index]
        sizes += [part.size for part in walk(factor) if isinstance(part, SizeValue)]
        lanes = Lanes.covering(self._axes[-1], self.width) if self.width > 1 else SCALAR
        return all(not data_indices(size) and (lanes.linear(size) or (1,))[0] == 0 for size in sizes)


def _with_quick_casts(body: Expr) -> Expr:
    """An `or` and a subtraction are several times as fast as the instruction that converts an integer."""
    new: dict[Expr, Expr] = {}
    biased: dict[Expr, Expr] = {}  # for each cast, its value plus `_INTEGER_FLOAT`
    for part in operands_first([body]):
        match part:
            case Primitive(name="cast", arguments=(byte,)) if byte.dtype is uint8 and part.dtype is float32:
                bits = _widened(new[byte]) | bitcast(expr(_INTEGER_FLOAT, float32), uint32)
                biased[part] = bitcast(bits, float32)
                new[part] = biased[part] - _INTEGER_FLOAT
            case Primitive(name="sub", arguments=(code, Const(value=zero))) if (
                code in biased and zero % 1 == 0
            ):
                new[part] = biased[code] - (_INTEGER_FLOAT + zero)
            case Primitive(name="sub", arguments=(Primitive(name="mul", arguments=(code, scale)), least)) if (
                code in biased
            ):
                new[part] = fma(new[code], new[scale], -new[least])
            case Primitive():
                new[part] = with_arguments(part, [new[argument] for argument in part.arguments])
            case _:
                new[part] = part
    return new[body]


def _widened(byte: Expr) -> Expr:
    """Computed in 32 bits, where a GPU would otherwise convert to and from its narrowest registers."""
    if isinstance(byte, Primitive) and byte.name in ("and", "or", "shl", "shr"):
        return with_arguments(byte, [*map(_widened, byte.arguments)]) & uint8.limits[1]
    return cast(byte, uint32)


def _never_fails(message: str, *_: Expr) -> None:
    raise AssertionError(f"decoding has no checks, yet one says: {message}")
