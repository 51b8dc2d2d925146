"""The default kernel where operands lie along one loop and the result along another.

A block computes a tile along the first loop into shared memory, and stores it along the second, so that both
its loads and its stores are coalesced. Operands that lie as the result does are read in the second step.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tensmith.backends.cuda.gpus import WARP
from tensmith.backends.cuda.kernels.builder import BLOCK_THREADS, GpuBuilder
from tensmith.backends.cuda.kernels.instructions import barrier
from tensmith.ir.expr.index import Index, unflatten
from tensmith.ir.expr.scalar import less
from tensmith.ir.expr.size import Size, atom_of, ceil_div, leaves, minimum, product, substitute
from tensmith.ir.graph.node import Node
from tensmith.ir.schedule.lanes import SCALAR, Lanes
from tensmith.ir.schedule.schedule import Loop, Schedule

_WHOLE_SIDE = 2 * WARP  # up to which a loop is not cut, since the cuts would split sectors
_TILE_ELEMENTS = 1024
_MOST_STAGED = 2  # nodes, whose tiles fit in any GPU's shared memory
_MOST_UNROLLED = 8


@dataclass(frozen=True)
class Transpose:
    schedule: Schedule
    loads: Loop
    staged: Sequence[Node]  # what passes through shared memory


def find_transpose(kernel: GpuBuilder, schedule: Schedule, offsets: Sequence[Size]) -> Transpose | None:
    """`offsets` are those of every access under `schedule`."""
    root, loops = kernel.group.root, schedule.loops
    if len(loops) < 2 or 0 in root.shape or _suits(loops[-1], offsets):
        return None

    def staged(node: Node, loads: Loop) -> list[Node]:
        own = kernel.offsets(lambda probe: probe.read(node, schedule.index, SCALAR))
        strided = [offset for offset in own if not _suits(loops[-1], [offset])]
        if not any(atom_of(loads.index) in leaves(offset) and _suits(loads, [offset]) for offset in strided):
            return []
        if _suits(loads, own):
            return [node]
        if node not in kernel.group.members or node.op is None or not node.op.elementwise:
            return []
        return [
            x for each in dict.fromkeys(node.inputs) if each.shape == root.shape for x in staged(each, loads)
        ]

    for loads in reversed(loops[:-1]):
        if nodes := list(dict.fromkeys(staged(root, loads))):
            return kernel.choices.among(
                "transpose", {"shared": Transpose(schedule, loads, nodes[:_MOST_STAGED]), "direct": None}
            )
    return None


def _suits(loop: Loop, offsets: Sequence[Size]) -> bool:
    return all(map(Lanes.covering(loop.index, 4).is_contiguous, offsets))


def transpose_kernel(kernel: GpuBuilder, plan: Transpose) -> None:
    tile = _Tile(kernel, plan)
    memories = {node: kernel.shared_memory(node.dtype, tile.slots(node)) for node in plan.staged}
    with tile.steps(along=0) as places:
        values = [{node: kernel.read(node, tile.index(at), SCALAR) for node in memories} for at in places]
        for at, each in zip(places, values):
            with kernel.b.if_(less(at[1], tile.sides[1])):
                for node, memory in memories.items():
                    memory[tile.slot(node, at)] = each[node]
    barrier(kernel.b)
    with tile.steps(along=1) as places:
        for at in places:
            inside = [less(place, limit) for place, limit in zip(at, tile.limits)]
            with kernel.b.if_(inside[0] & inside[1]):
                index = tile.index(at)
                for node, memory in memories.items():
                    kernel.remember(node, index, SCALAR, memory[tile.slot(node, at)])
                kernel.write(index, kernel.read(kernel.group.root, index, SCALAR), SCALAR)


class _Tile:
    """A place in it is a pair: along the loop of the loads, and along that of the stores."""

    def __init__(self, kernel: GpuBuilder, plan: Transpose) -> None:
        self._kernel, self._schedule = kernel, plan.schedule
        self._loops = plan.loads, plan.schedule.loops[-1]
        whole = [
            x.extent if isinstance(x.extent, int) and x.extent <= _WHOLE_SIDE else 0 for x in self._loops
        ]
        cut = WARP * max(_TILE_ELEMENTS // (WARP * (max(whole) or WARP)), 1)
        self.sides = [side or cut for side in whole]
        self._size = math.prod(self.sides)
        others = [loop for loop in plan.schedule.loops if all(loop is not own for own in self._loops)]
        counts = [x.extent for x in others] + [ceil_div(x.extent, n) for x, n in zip(self._loops, self.sides)]
        block, _ = kernel.launch(product(counts), min(BLOCK_THREADS, -(-self._size // WARP) * WARP))
        places = [kernel.b.index(at, "at", count) for at, count in zip(unflatten(block, counts), counts)]
        self._outer = {atom_of(loop.index): at for loop, at in zip(others, places)}
        self._corner = [at * side for at, side in zip(places[-2:], self.sides)]
        self.limits = [minimum(x.extent - at, n) for x, at, n in zip(self._loops, self._corner, self.sides)]

    @contextmanager
    def steps(self, along: int) -> Iterator[list[Index]]:
        """Some of this thread's places at a time. Neighbouring threads are neighbours `along` one side."""
        threads, side = self._kernel.threads, self.sides[along]
        steps = -(-self._size // threads)
        has_loops = any(node.definition.reductions for node in self._kernel.group.members)
        trips = steps if has_loops else -(-steps // _MOST_UNROLLED)
        unrolled = -(-steps // trips)
        with self._kernel.b.loop(trips, "trip") as trip:
            items = ((trip * unrolled + step) * threads + self._kernel.thread for step in range(unrolled))
            yield [(item // side, item % side) if along else (item % side, item // side) for item in items]

    def index(self, place: Index) -> Index:
        """Places past an edge repeat it, so that no load is in a branch."""
        values = dict(self._outer)
        for loop, corner, at in zip(self._loops, self._corner, place):
            nearest = minimum(corner + at, loop.extent - 1)
            values[atom_of(loop.index)] = self._kernel.b.index(nearest, "at", loop.extent)
        return tuple(substitute(position, values) for position in self._schedule.index)

    def slots(self, node: Node) -> int:
        last = self.slot(node, [side - 1 for side in self.sides])
        assert isinstance(last, int)
        return last + 1

    def slot(self, node: Node, place: Sequence[Size]) -> Size:
        """The shorter side is innermost. A gap where its steps come round to a bank avoids conflicts."""
        inner = self.sides.index(min(self.sides))
        position, in_word = (
            place[1 - inner] * self.sides[inner] + place[inner],
            max(4 // node.dtype.itemsize, 1),
        )
        return position + position // math.lcm(self.sides[inner], WARP * in_word) * in_word
