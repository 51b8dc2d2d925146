"""The default kernel where operands lie along one loop and the result along another.

Elements are computed along the first, so that loads are whole vectors, and transposed in registers, so
that stores are too.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tensmith.backends.cpu.kernels.builder import CpuBuilder
from tensmith.backends.cpu.kernels.gemm.packing import transposed
from tensmith.ir.expr.index import Index, flatten
from tensmith.ir.expr.scalar import Expr, less, shuffle, splat
from tensmith.ir.expr.size import Size, atom_of, ceil_div, estimate, leaves, minimum, substitute
from tensmith.ir.schedule.lanes import Lanes, vector_loop
from tensmith.ir.schedule.schedule import Loop, Schedule

SIDE = 16  # of a tile: a cache line of float32, and a whole number of any vector that is transposed
MOST_INTERLEAVED = 4
INTERLEAVED_VECTORS = 64  # in a task


@dataclass(frozen=True)
class Transpose:
    schedule: Schedule
    loads: Loop
    stores: Loop
    width: int

    @property
    def others(self) -> list[Loop]:
        return [loop for loop in self.schedule.loops if loop is not self.loads and loop is not self.stores]

    def index(self, others: Sequence[Size], load: Size, store: Size) -> Index:
        loops = (*self.others, self.loads, self.stores)
        values = {atom_of(loop.index): value for loop, value in zip(loops, (*others, load, store))}
        return tuple(substitute(position, values) for position in self.schedule.index)

    @property
    def interleaves(self) -> bool:
        """Whether the result is pixels of a few channels, each of which is loaded from its own plane."""
        return self.stores.extent in range(2, MOST_INTERLEAVED + 1) and self.loads is self.schedule.loops[-2]


def find_transpose(kernel: CpuBuilder, schedule: Schedule, offsets: Sequence[Size]) -> Transpose | None:
    """`offsets` are those of every access under `schedule`, with the store last."""
    dtype = kernel.group.root.dtype
    width = kernel.isa.lanes(dtype)
    if len(schedule.loops) < 2 or not 1 < width <= SIDE or dtype.is_half or dtype.kind == "bool":
        return None

    def suits_loads(loop: Loop) -> bool:
        return all(map(Lanes.covering(loop.index, width).is_contiguous, offsets[:-1]))

    *outer, stores = schedule.loops
    if (plan := Transpose(schedule, outer[-1], stores, width)).interleaves and estimate(
        outer[-1].extent
    ) >= width:
        steps = (Lanes.covering(outer[-1].index, width).linear(offset) for offset in offsets[:-1])
        if all(step and (step[0] in (0, 1) or kernel.shuffles(step[0])) for step in steps):
            return plan
    if suits_loads(stores):
        return None
    for loads in reversed(outer):
        if suits_loads(loads) and 2 * estimate(loads.extent) >= width and _moves(loads, offsets[:-1]):
            return Transpose(schedule, loads, stores, width) if 2 * estimate(stores.extent) >= width else None
    return None


def _moves(loop: Loop, offsets: Sequence[Size]) -> bool:
    return any(atom_of(loop.index) in leaves(offset) for offset in offsets)


def transpose_kernel(kernel: CpuBuilder, plan: Transpose) -> None:
    (_interleave if plan.interleaves else _transpose_tiles)(kernel, plan)


def _transpose_tiles(kernel: CpuBuilder, plan: Transpose) -> None:
    """A task is one tile. The longer side is outermost, which leaves the fewest streams of memory."""
    b, root, loads, stores, width = kernel.b, kernel.group.root, plan.loads, plan.stores, plan.width
    step = 1 if estimate(loads.extent) >= estimate(stores.extent) else -1
    sides = [ceil_div(loop.extent, SIDE) for loop in (loads, stores)][::step]
    tasks, vectors = (*(loop.extent for loop in plan.others), *sides), SIDE // width
    with kernel.task_nest(tasks) as task:
        place = [b.index(position, "at", extent) for position, extent in zip(task, tasks)]
        others, (across, down) = place[:-2], place[-2:][::step]
        tile = b.allocate(root.dtype, SIDE * SIDE, "tile")
        with b.loop(minimum(stores.extent - down * SIDE, SIDE), "row") as row:
            index = plan.index(others, loads.index, b.index(down * SIDE + row, "row", stores.extent))

            def compute(lanes: Lanes) -> None:
                value = splat(kernel.read(root, index, lanes), width)
                tile.store(row * SIDE + lanes.start - across * SIDE, value)

            vector_loop(b, loads.index, loads.extent, width, compute, (across * vectors, vectors))

        with b.loop(minimum(ceil_div(loads.extent, width) - across * vectors, vectors), "vector") as vector:

            def store(lanes: Lanes) -> None:
                square = tile.shifted((lanes.start - down * SIDE) * SIDE + vector * width)
                for at, value in enumerate(transposed([square.load(n * SIDE, width) for n in range(width)])):
                    column = across * SIDE + vector * width + at
                    with b.if_(less(column if loads.extent % width != 0 else -1, loads.extent)):
                        kernel.write(plan.index(others, column, stores.index), value, lanes)

            vector_loop(b, stores.index, stores.extent, width, store, (down * vectors, vectors))


def _interleave(kernel: CpuBuilder, plan: Transpose) -> None:
    b, root, loads, width = kernel.b, kernel.group.root, plan.loads, plan.width
    count = estimate(plan.stores.extent)
    tasks = [loop.extent for loop in plan.others]
    place = max(len(tasks) - 1, 0)  # there is often one block, so tasks run along the rows
    tasks.insert(place, ceil_div(loads.extent, INTERLEAVED_VECTORS * width))
    with kernel.task_nest(tuple(tasks)) as task:
        block, others = task[place], (*task[:place], *task[place + 1 :])

        def copy(lanes: Lanes) -> None:
            planes = [
                splat(kernel.read(root, plan.index(others, loads.index, plane), lanes), width)
                for plane in range(count)
            ]
            planes += planes[-1:] * (MOST_INTERLEAVED - count)
            pairs = (shuffle(range(2 * width), *planes[at : at + 2]) for at in (0, 2))
            value = shuffle([at % count * width + at // count for at in range(count * width)], *pairs)
            mask = lanes.mask
            if isinstance(mask, Expr):
                mask = shuffle([at // count for at in range(count * width)], mask)
            elif mask is not None:
                mask *= count
            kernel.output.store(flatten(plan.index(others, lanes.start, 0), root.shape), value, mask)

        window = block * INTERLEAVED_VECTORS, INTERLEAVED_VECTORS
        vector_loop(b, loads.index, loads.extent, width, copy, window)
