"""Chooses the microkernel of a matmul or a convolution, and fits the special ones to `Gemm`'s tasks."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tensmith.backends.cpu.isa.base import MatrixUnit
from tensmith.backends.cpu.kernels.builder import CpuBuilder, Prefetch
from tensmith.backends.cpu.kernels.gemm.blocking import NC_SHARE, Gemm, Multiply
from tensmith.backends.cpu.kernels.gemm.gemv import gemv_template
from tensmith.backends.cpu.kernels.gemm.int16_accumulation import BoundedPanels, Int16Accumulator
from tensmith.backends.cpu.kernels.gemm.matrix_units import UnitPanels, unit_for, unit_microkernel
from tensmith.backends.cpu.kernels.gemm.microkernel import (
    Tile,
)
from tensmith.backends.cpu.kernels.gemm.packing import Panels
from tensmith.backends.cpu.kernels.gemm.problems import GemmProblem, IndirectConvolution, Matmul
from tensmith.compiler.kernels.builder import Packing
from tensmith.ir.expr.dots import BYTE_PAIRS
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.evaluate import static_shape
from tensmith.ir.loop.builder import Array
from tensmith.ops.products import matmul


def gemm_kernel(kernel: CpuBuilder) -> None:
    node = kernel.group.product
    assert node is not None
    if gemv := gemv_template(kernel):
        gemv()
        return
    problem = Matmul(kernel, node) if node.op is matmul else IndirectConvolution(kernel, node)
    if problem.dot is BYTE_PAIRS:
        _Int16Gemm(kernel, problem).emit_prepacked()
        return
    if kernel.is_weight(problem.right) and (
        unit := unit_for(kernel, problem.dot, problem.rows, problem.columns, problem.depth)
    ):
        UnitGemm(kernel, problem, unit, *static_shape((problem.segments, problem.depth))).emit()
        return
    gemm = Gemm(kernel, problem)
    if kernel.is_weight(problem.right):
        gemm.emit_with_weights()
    else:
        gemm.emit_with_packing()


class _Int16Gemm(Gemm):
    """The same tasks, with the microkernel of `int16_accumulation`."""

    nc_share = NC_SHARE // 2  # rows are packed and measured again for each NC block

    def __init__(self, kernel: CpuBuilder, problem: GemmProblem) -> None:
        super().__init__(kernel, problem)
        self.accumulator = Int16Accumulator(kernel, problem, self.tile, self.heights)

    def _panel(self) -> tuple[Size, Size]:
        packing = self._packing(self.problem.weight_panels(self.tile, 0)[0])
        return packing.size, packing.runs

    def _packing(self, panels: Panels) -> BoundedPanels:
        return BoundedPanels(panels)

    def _multiplier(self, batch: Size, first: Size, height: Size) -> Multiply:
        self.accumulator.pack_rows(self.problem.tile_rows(self.tile, batch, first), height)
        return partial(self.accumulator.multiply, height)


class UnitGemm(Gemm):
    """The same tasks, with the microkernel of a matrix unit."""

    sums_together = True  # all the segments

    def __init__(
        self, kernel: CpuBuilder, problem: GemmProblem, unit: MatrixUnit, segments: int, depth: int
    ) -> None:
        assert problem.dot is not None
        self.microkernel = unit_microkernel(kernel, unit, problem.dot, segments, depth, self.sums_together)
        inner, extra = self._plain_panels(problem, self.microkernel.tile)
        width, itemsize = self.microkernel.tile.width, problem.right.dtype.itemsize
        panels = math.prod(inner.shape) * itemsize // (4 * segments * (depth + extra) * width)
        self.packing = UnitPanels(inner, unit, panels, segments, depth, extra, width, itemsize)
        super().__init__(kernel, problem, self.microkernel.tile)

    def emit(self) -> None:
        self.microkernel.begin()
        self.emit_prepacked()
        self.microkernel.end()

    def _plain_panels(self, problem: GemmProblem, tile: Tile) -> tuple[Packing, int]:
        """Also gives how many other rows follow a segment's weights."""
        return problem.weight_panels(tile, 0)[0], 0

    def _panel(self) -> tuple[Size, Size]:
        _, segments, rows, _ = self.packing.shape
        steps = segments * self.packing.padded // self.packing.unit.depth
        return segments * rows * self.tile.width, steps * self.microkernel.prefetches

    def _packing(self, panels: Panels) -> Packing:
        return self.packing

    def _multiplier(self, batch: Size, first: Size, height: Size) -> Multiply:
        with self.b.loop(height, "row") as row:
            rows = self.problem.tile_rows(replace(self.tile, rows=1), batch, first + row)
            self._pack_row(row, lambda segment: rows(segment, 0))
        return lambda panel, sums, ahead: self._multiply(panel, height, sums, ahead)

    def _pack_row(self, row: Size, source: Callable[[Size], Array]) -> None:
        self.microkernel.pack_row(row, source)

    def _multiply(self, panel: Array, height: Size, sums: Array, ahead: Prefetch) -> None:
        self.microkernel.multiply(0, panel, height, sums, ahead)
