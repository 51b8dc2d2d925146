"""The operands of a GEMM. Either is a matrix of lines, and a line is a row of the left or a column of the
right. Each line has the product's depth in terms."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.backends.cuda.gpus import VECTOR_BYTES
from tensmith.backends.cuda.kernels.alignment import aligned_width
from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.base.dtypes import DType, uint32
from tensmith.compiler.fusion.group import is_view
from tensmith.ir.expr.formula import all_of
from tensmith.ir.expr.index import Index, unflatten
from tensmith.ir.expr.scalar import Expr, cast, expr, in_range, splat
from tensmith.ir.expr.size import Size, at_most, atom_of, maximum, minimum, variable
from tensmith.ir.graph.node import Node
from tensmith.ir.loop.builder import Array
from tensmith.ir.schedule.lanes import SCALAR, Lanes
from tensmith.ops.windows import Window

SECTOR_BYTES = 32  # the least that a GPU fetches


class Matrix(ABC):
    """What a subclass does not say is as for a matrix that is in memory, with its terms side by side."""

    dtype: DType
    by_depth = True  # a line's terms are neighbours in memory. Otherwise the lines are
    width: int  # of the widest vector of neighbours that can be read at once
    is_stored = True  # it has an `address`
    is_affine = True  # one register serves all of a thread's addresses

    @abstractmethod
    def read(self, line: Size, term: Size, width: int) -> Expr:
        """An element and its next neighbours. They must be within the matrix, but need not be `inside`."""

    def address(self, line: Size, term: Size) -> Expr:
        raise NotImplementedError

    def inside(self, line: Size, term: Size) -> Expr:
        """Whether an element is not padding."""
        return all_of([])

    def prepare(self, line: Size) -> None:
        """Do the arithmetic that all of a line's terms share."""


class Elements(Matrix):
    """The elements of a node, which may be a view or be computed as they are read."""

    def __init__(
        self, kernel: GpuBuilder, node: Node, shape: tuple[Size, Size], index: Callable[[Size, Size], Index]
    ) -> None:
        self._kernel, self._node, self._shape, self._index, self.dtype = (
            kernel,
            node,
            shape,
            index,
            node.dtype,
        )
        source = node
        while source in kernel.group.members and is_view(source):
            source = source.inputs[0]
        self.is_stored = source not in kernel.group.members
        line, term = variable("line", shape[0]), variable("term", shape[1])
        if self.is_stored:
            offsets = [kernel.spare().locate(node, index(line, term))[1]]
        else:
            offsets = kernel.offsets(lambda probe: probe.read(node, index(line, term), SCALAR))
        across, along = (
            sum(Lanes.covering(axis, 2).is_contiguous(offset) for offset in offsets) for axis in (line, term)
        )
        self.by_depth = along >= across or shape[0] == 1
        axis, extent = (term, shape[1]) if self.by_depth else (line, shape[0])
        most = VECTOR_BYTES // node.dtype.itemsize
        self.width = aligned_width(offsets, axis, extent, most, uniform=not self.is_stored)

    def read(self, line: Size, term: Size, width: int) -> Expr:
        if width == 1:
            return self._kernel.read(self._node, self._safe_index(line, term), SCALAR)
        axis = variable("along", self._shape[self.by_depth])
        index = self._safe_index(line, axis) if self.by_depth else self._safe_index(axis, term)
        lanes = Lanes(atom_of(axis), term if self.by_depth else line, width)
        return splat(self._kernel.read(self._node, index, lanes), width)

    def address(self, line: Size, term: Size) -> Expr:
        array, offset = self._kernel.locate(self._node, self._index(line, term))
        return array.address(offset)

    def prepare(self, line: Size) -> None:
        for position in self._index(line, 0):
            self._kernel.b.let(expr(position))

    def _safe_index(self, line: Size, term: Size) -> Index:
        return self._index(line, term)


class Patches(Elements):
    """The matrix that im2col would make: a line is a pixel of the result, and a term a tap and a channel."""

    is_affine = False

    def __init__(self, kernel: GpuBuilder, conv: Node, shape: tuple[Size, Size], group: Size) -> None:
        image, taps = conv.inputs[0], conv.inputs[1].shape[:-1]
        windows: tuple[Window, ...] = conv.attributes["windows"]
        self._padded = [False, *map(is_padded, windows, image.shape[1:]), False]
        is_dense = image not in kernel.group.members and image.shape[-1] == taps[-1]
        if windows and is_dense and windows[-1].dilation == 1 and not self._padded[-2]:
            taps = (*taps[:-2], 1, taps[-2] * taps[-1])  # a window's line reads as one pixel of many channels

        def index(line: Size, term: Size) -> Index:
            (batch, *steps), (*tap, channel) = unflatten(line, conv.shape[:-1]), unflatten(term, taps)
            return batch, *map(Window.position, windows, steps, tap), group * taps[-1] + channel

        super().__init__(kernel, image, shape, index)
        if any(self._padded):  # a vector must be all padding or none
            self.width = self.width if self.by_depth else 1
            while taps[-1] % self.width != 0:
                self.width //= 2

    def inside(self, line: Size, term: Size) -> Expr:
        axes = zip(self._padded, self._index(line, term), self._node.shape)
        return all_of([is_within(position, extent) for padded, position, extent in axes if padded])

    def _safe_index(self, line: Size, term: Size) -> Index:
        axes = zip(self._padded, self._index(line, term), self._node.shape)
        return tuple(clamped(position, extent) if padded else position for padded, position, extent in axes)


def is_padded(window: Window, extent: Size) -> bool:
    return not (at_most(window.before, 0) and at_most(window.reach, extent))


def is_within(position: Size, extent: Size) -> Expr:
    """In one comparison of 32 bits, where the sizes allow it."""
    if at_most(-(2**30), position) and at_most(position, 2**30) and at_most(extent, 2**30):
        return cast(expr(position), uint32) < cast(expr(extent), uint32)
    return in_range(position, extent)


def clamped(position: Size, extent: Size) -> Size:
    return minimum(maximum(position, 0), extent - 1)


@dataclass(frozen=True)
class ByColumn:
    """Packs a weight that is `[matrices, depth, columns]` as `[matrices, columns, depth]`, with zeros to fill
    each column's last sector. This suits every tile, so kernels of different shapes share one copy."""

    matrices: int
    depth: int
    columns: int
    itemsize: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.matrices, self.columns, self.depth + -self.depth % (SECTOR_BYTES // self.itemsize)

    def __call__(self, weight: NDArray[Any]) -> NDArray[Any]:
        packed = np.zeros(self.shape, weight.dtype)
        packed[..., : self.depth] = weight.reshape(self.matrices, self.depth, self.columns).swapaxes(1, 2)
        return packed


class PackedWeight(Matrix):
    def __init__(self, kernel: GpuBuilder, node: Node, packing: ByColumn, first_column: Size) -> None:
        self.dtype, self.width = node.dtype, VECTOR_BYTES // node.dtype.itemsize
        self._array: Array = kernel.array(node, packing)
        self._first, self._stride = first_column, packing.shape[-1]

    def read(self, line: Size, term: Size, width: int) -> Expr:
        return self._array.load((self._first + line) * self._stride + term, width)

    def address(self, line: Size, term: Size) -> Expr:
        return self._array.address((self._first + line) * self._stride + term)
