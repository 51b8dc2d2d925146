"""Takes a tile's sums from shared memory to the result.

Whichever thread summed an element, here neighbouring threads take neighbouring vectors of a row. The
epilogue's reads and the stores are then coalesced, and its code is written out only a few times.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

from tensmith.backends.cuda.gpus import VECTOR_BYTES
from tensmith.backends.cuda.kernels.alignment import aligned_width
from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.gemm.tiles import ENOUGH_BLOCKS, Plan
from tensmith.backends.cuda.kernels.instructions import barrier
from tensmith.backends.cuda.kernels.tensor_cores import SwizzledTile
from tensmith.ir.expr.formula import all_of
from tensmith.ir.expr.scalar import Const, Expr, cast, expr
from tensmith.ir.expr.size import Size, atom_of, minimum, variable
from tensmith.ir.schedule.lanes import SCALAR, Lanes

_IN_FLIGHT = 4  # vectors whose reads a thread starts before it waits for any
_LONG_EPILOGUE = 12  # operators, beyond which it is written out once


class Results:
    def __init__(self, kernel: GpuBuilder, plan: Plan, sums: SwizzledTile, corner: tuple[Size, Size]) -> None:
        self._kernel, self._b, self._plan, self._sums, self._corner = kernel, kernel.b, plan, sums, corner
        self._slices = plan.tile.slices

    def store(self) -> None:
        """Sum the slices, and apply the epilogue."""
        kernel, problem, width = self._kernel, self._plan.problem, self._width()
        most = _IN_FLIGHT if len(kernel.group.members) <= _LONG_EPILOGUE else 1
        with self._vectors(width, most) as places:
            finished = []
            for place in places:
                # Clamped, the reads need no branch, and so all start at once.
                row = self._clamped(self._corner[0] + place[0], problem.rows, self._sums.rows)
                first = self._corner[1] + place[1]
                first = (
                    self._clamped(first // width, problem.columns // width, self._sums.columns // width)
                    * width
                )
                column = variable("column", problem.columns)
                lanes = Lanes(atom_of(column), first, width)
                value = cast(self._sum(*place, width), problem.node.dtype)
                finished.append(
                    (*kernel.apply_epilogue(problem.result_index(row, column), value, lanes), lanes)
                )
            for place, stored in zip(places, finished):
                with self._b.if_(self._exists(*place)):
                    kernel.write(*stored)

    def combine(self, number: Size, split: Size, splits: Size) -> Expr:
        """Join the blocks that share the tile `number`, and give whether this one now holds the whole sums.

        The last to arrive adds all the parts in one order, so the result does not depend on which that is.
        """
        kernel, b, plan, dtype = self._kernel, self._b, self._plan, self._sums.memory.dtype
        area, width = self._sums.rows * self._sums.columns, VECTOR_BYTES // dtype.itemsize
        blocks = plan.blocks
        parts = kernel.workspace(dtype, (blocks if isinstance(blocks, int) else 2 * ENOUGH_BLOCKS) * area)
        parts, is_whole = parts.shifted(number * splits * area), b.cell(expr(splits) <= 1, "is_whole")
        with b.if_(expr(splits) > 1):
            with self._vectors(width, 1) as ((row, column),), b.if_(self._exists(row, column)):
                parts.store(split * area + row * self._sums.columns + column, self._sum(row, column, width))
            with kernel.last_to_arrive(number, splits):
                with self._vectors(width, 1) as ((row, column),), b.if_(self._exists(row, column)):
                    mine, total = (
                        parts.shifted(row * self._sums.columns + column),
                        b.cell(Const(0, dtype, width)),
                    )
                    with b.loop(splits // _IN_FLIGHT, "parts") as some:
                        values = [
                            mine.load((some * _IN_FLIGHT + at) * area, width) for at in range(_IN_FLIGHT)
                        ]
                        total.value += reduce(operator.add, values)
                    with b.loop(splits, "part", begin=splits // _IN_FLIGHT * _IN_FLIGHT) as part:
                        total.value += mine.load(part * area, width)
                    for at in range(self._slices):
                        self._sums.stage(at).at(row, column).store(
                            0, Const(0, dtype, width) if at else total.value
                        )
                barrier(b)
                is_whole.value = True
        return is_whole.value

    @contextmanager
    def _vectors(self, width: int, most: int) -> Iterator[list[tuple[Size, Size]]]:
        """Loop over this thread's vectors of the tile, up to `most` at a time."""
        threads, across = self._kernel.threads, self._sums.columns // width
        count = self._sums.rows * across
        together = next((n for n in range(most, 1, -1) if count % (n * threads) == 0), 1)
        with self._b.loop(-(-count // (threads * together)), "vectors") as turn:
            numbers = [(turn * together + at) * threads + self._kernel.thread for at in range(together)]
            with self._b.if_(expr(numbers[0]) < count):
                yield [(number // across, number % across * width) for number in numbers]

    def _sum(self, row: Size, column: Size, width: int) -> Expr:
        slices = (self._sums.stage(at).at(row, column).load(0, width) for at in range(self._slices))
        return reduce(operator.add, slices)

    def _exists(self, row: Size, column: Size) -> Expr:
        problem, tile = self._plan.problem, self._plan.tile
        axes = zip(self._corner, (row, column), (problem.rows, problem.columns), (tile.rows, tile.columns))
        return all_of([expr(first + at) < extent for first, at, extent, size in axes if extent % size != 0])

    def _clamped(self, position: Size, extent: Size, tiled: int) -> Size:
        return (
            position
            if extent % tiled == 0
            else self._b.index(expr(minimum(position, extent - 1)), "at", extent)
        )

    def _width(self) -> int:
        problem = self._plan.problem
        row, column = variable("row", problem.rows), variable("column", problem.columns)
        index, zero = problem.result_index(row, column), Const(0, problem.node.dtype)
        offsets = self._kernel.offsets(lambda probe: probe.finish_product(index, zero, SCALAR))
        return aligned_width(offsets, column, problem.columns, VECTOR_BYTES // problem.total.itemsize)
