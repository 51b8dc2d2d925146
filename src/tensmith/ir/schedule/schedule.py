"""Schedules: which loops visit the indices of a tensor, and in what order.

A schedule starts with a loop for each axis, and each step gives a new schedule. None changes the set of
indices that are visited.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tensmith.ir.expr.index import Index, Shape, unflatten
from tensmith.ir.expr.size import (
    Atom,
    Poly,
    Size,
    atom_of,
    ceil_div,
    leaves,
    minimum,
    product,
    substitute,
    variable,
)
from tensmith.ir.loop.builder import Builder
from tensmith.ir.schedule.lanes import SCALAR, Lanes, vector_loop


@dataclass(frozen=True)
class Loop:
    index: Poly
    extent: Size
    width: int = 1  # above 1, the loop is vectorised and its last vector is masked

    @staticmethod
    def over(extent: Size, name: str) -> Loop:
        return Loop(variable(name, extent), extent)


@dataclass(frozen=True)
class Schedule:
    loops: tuple[Loop, ...]  # outermost first
    index: Index  # the tensor's index, in terms of the loops'
    parallel_loops: int = 0  # so many of the outermost loops are shared among threads

    @staticmethod
    def over(shape: Shape) -> Schedule:
        """Row-major order, with no loop for an axis of size 1."""
        loops = [None if extent == 1 else Loop.over(extent, f"i{axis}") for axis, extent in enumerate(shape)]
        return Schedule(tuple(filter(None, loops)), tuple(loop.index if loop else 0 for loop in loops))

    def split(self, place: int, factor: int) -> Schedule:
        """`for i < n` becomes `for o < ceil(n / factor): for j < factor`. The last run is cut short."""
        loop = self.loops[place]
        outer = Loop.over(ceil_div(loop.extent, factor), "block")
        exact = loop.extent % factor == 0
        inner = Loop.over(factor if exact else minimum(factor, loop.extent - outer.index * factor), "j")
        return self._replace(place, 1, (outer, inner), [outer.index * factor + inner.index])

    def fuse(self, place: int, count: int) -> Schedule:
        """`for i < m: for j < n` becomes `for f < m * n`, for `count` loops from `place`."""
        extents = [loop.extent for loop in self.loops[place : place + count]]
        fused = Loop.over(product(extents), "f")
        return self._replace(place, count, (fused,), unflatten(fused.index, extents))

    def reorder(self, order: Sequence[int]) -> Schedule:
        """Loop `order[k]` moves to place `k`."""
        assert sorted(order) == list(range(len(self.loops))), f"{order} is not an order of the loops"
        return replace(self, loops=tuple(self.loops[place] for place in order))

    def vectorize(self, width: int) -> Schedule:
        """Run the innermost loop `width` indices at a time."""
        return replace(self, loops=(*self.loops[:-1], replace(self.loops[-1], width=width)))

    def parallel(self, count: int) -> Schedule:
        """Make a task of each iteration of the outermost `count` loops."""
        shared = self.loops[:count]
        indices = {atom_of(loop.index) for loop in shared}
        assert all(loop.width == 1 and indices.isdisjoint(leaves(loop.extent)) for loop in shared)
        return replace(self, parallel_loops=count)

    @property
    def tasks(self) -> Size:
        return product(loop.extent for loop in self.loops[: self.parallel_loops])

    def emit(self, b: Builder, task: Size, body: Callable[[Index, Lanes], None]) -> None:
        """Write the loops of one task around `body`."""
        shared = self.loops[: self.parallel_loops]
        positions = unflatten(task, [loop.extent for loop in shared])
        bound = {atom_of(loop.index): position for loop, position in zip(shared, positions)}
        self._emit(b, self.loops[self.parallel_loops :], bound, body)

    def _emit(
        self, b: Builder, loops: Sequence[Loop], bound: dict[Atom, Size], body: Callable[[Index, Lanes], None]
    ) -> None:
        def inside(position: dict[Atom, Size], lanes: Lanes) -> None:
            body(tuple(substitute(size, bound | position) for size in self.index), lanes)

        if not loops:
            inside({}, SCALAR)
            return
        name, extent = atom_of(loops[0].index), substitute(loops[0].extent, bound)
        if loops[0].width > 1:
            axis = variable("x", extent)
            vector_loop(b, axis, extent, loops[0].width, lambda lanes: inside({name: axis}, lanes))
        else:
            with b.loop(extent) as position:
                self._emit(b, loops[1:], bound | {name: position}, body)

    def _replace(self, place: int, count: int, new: Sequence[Loop], values: Sequence[Size]) -> Schedule:
        old = {atom_of(loop.index): value for loop, value in zip(self.loops[place : place + count], values)}
        later = (replace(loop, extent=substitute(loop.extent, old)) for loop in self.loops[place + count :])
        index = tuple(substitute(size, old) for size in self.index)
        return replace(self, loops=(*self.loops[:place], *new, *later), index=index)
