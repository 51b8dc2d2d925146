"""Finds how a kernel's body walks memory, which is what a default schedule is chosen from."""

from collections.abc import Callable
from typing import TypeVar

from tensmith.compiler.kernels.builder import KernelBuilder
from tensmith.ir.expr.index import Index
from tensmith.ir.expr.size import Atom, Size, Variable, atom_of, leaves, linear_in
from tensmith.ir.schedule.lanes import SCALAR, Lanes
from tensmith.ir.schedule.schedule import Loop, Schedule

K = TypeVar("K", bound=KernelBuilder)


def _offsets(kernel: K, index: Index, body: Callable[[K, Index, Lanes], None]) -> list[Size]:
    return kernel.offsets(lambda probe: body(probe, index, SCALAR))


def fuse_contiguous(
    kernel: K, schedule: Schedule, body: Callable[[K, Index, Lanes], None]
) -> tuple[Schedule, list[Size]]:
    """Fuse each run of loops that walk every operand as one loop would, and give the accesses' offsets."""
    offsets, loops = _offsets(kernel, schedule.index, body), schedule.loops

    def continues(outer: Loop, inner: Loop) -> bool:
        steps = ([linear_in(offset, atom_of(loop.index)) for loop in (outer, inner)] for offset in offsets)
        return all(a is not None and b is not None and a[0] == b[0] * inner.extent for a, b in steps)

    end = len(loops)
    for place in reversed(range(len(loops))):
        if place == 0 or not continues(loops[place - 1], loops[place]):
            if end - place > 1:
                schedule = schedule.fuse(place, end - place)
            end = place
    return schedule, _offsets(kernel, schedule.index, body)


def reduction_axes(offset: Size, outer: set[Atom]) -> list[Variable]:
    return [atom for atom in leaves(offset) - outer if isinstance(atom, Variable) and atom.name == "r"]
