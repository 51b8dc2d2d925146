"""The kernel for a group with no template: its formulas, under a schedule chosen from their accesses."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from tensmith.backends.cpu.kernels.builder import CpuBuilder
from tensmith.backends.cpu.kernels.transpose import find_transpose, transpose_kernel
from tensmith.compiler.kernels.accesses import fuse_contiguous, reduction_axes
from tensmith.ir.expr.index import Index, Shape
from tensmith.ir.expr.size import Atom, Size, at_most, atom_of, estimate, lift
from tensmith.ir.schedule.lanes import Lanes
from tensmith.ir.schedule.schedule import Loop, Schedule

TASK_ELEMENTS = 2048  # a longer innermost loop is split, so that threads can share it

Body: TypeAlias = Callable[[CpuBuilder, Index, Lanes], None]


def default_kernel(kernel: CpuBuilder) -> None:
    root = kernel.group.root

    def body(kernel: CpuBuilder, index: Index, lanes: Lanes) -> None:
        kernel.write(index, kernel.read(root, index, lanes), lanes)

    schedule, offsets = fuse_contiguous(kernel, Schedule.over(root.shape), body)
    if plan := find_transpose(kernel, schedule, offsets):
        transpose_kernel(kernel, plan)
    else:
        _emit(kernel, _vectorise(kernel, schedule, offsets), body)


def visit(kernel: CpuBuilder, shape: Shape, body: Body) -> None:
    """Make the kernel's tasks run `body` at each index of `shape`."""
    _emit(kernel, _vectorise(kernel, *fuse_contiguous(kernel, Schedule.over(shape), body)), body)


def _emit(kernel: CpuBuilder, schedule: Schedule, body: Body) -> None:
    with kernel.task_loop(schedule.tasks) as task:
        schedule.emit(kernel.b, task, partial(body, kernel))


def _vectorise(kernel: CpuBuilder, schedule: Schedule, offsets: list[Size]) -> Schedule:
    nodes = kernel.group.nodes
    reduces = any(node.definition.reductions for node in nodes)
    native = min(kernel.isa.lanes(node.dtype) for node in nodes)
    if native > 1:  # otherwise the target has no vectors of one of the types
        native = max(native, kernel.isa.lanes(kernel.group.root.dtype) // 2)
    outer = {atom_of(loop.index) for loop in schedule.loops}

    def cost(loop: Loop) -> float:
        return _cost(offsets, outer, atom_of(loop.index), loop.extent, native)

    best = min(reversed(schedule.loops), key=cost, default=None)
    inner = max((atom for offset in offsets for atom in reduction_axes(offset, outer)), default=None)
    if inner is not None and inner.high is not None:
        across = _cost(offsets, outer, inner, inner.high, native) + native  # and then the lanes combine
        if best is None or across < cost(best):
            kernel.reduction_width = _width(inner.high, native, 4)
            best = None
    if best is None:
        return schedule.parallel(len(schedule.loops))

    place = schedule.loops.index(best)
    schedule = schedule.reorder([*(p for p in range(len(schedule.loops)) if p != place), place])
    contiguous = all(_is_contiguous(offset, atom_of(best.index), native) for offset in offsets)
    # Several registers at once hide the latency of a long expression, or of a running total.
    width = _width(best.extent, native, (4 if reduces else 2) if contiguous else 1)
    block = 4 * width if reduces else TASK_ELEMENTS
    if not at_most(best.extent, 2 * block):
        schedule = schedule.split(len(schedule.loops) - 1, block)
    return schedule.vectorize(width).parallel(len(schedule.loops) - 1)


def _width(extent: Size, native: int, most_registers: int) -> int:
    width = native * most_registers
    while width > native and (estimate(extent) < width or (isinstance(extent, int) and extent % width)):
        width //= 2
    return width


def _is_contiguous(offset: Size, axis: Atom, width: int) -> bool:
    return Lanes.covering(lift(axis), width).is_contiguous(offset)


def _cost(offsets: list[Size], outer: set[Atom], axis: Atom, extent: Size, width: int) -> float:
    """Memory instructions for each element of the result, if `axis` is the one that is vectorised."""
    total = 0.0
    for offset in offsets:
        axes = reduction_axes(offset, outer)
        repeats = float(math.prod(estimate(reduced.high) for reduced in axes if reduced.high is not None))
        if axis in outer or axes:
            repeats *= (1 if _is_contiguous(offset, axis, width) else width) / max(
                min(estimate(extent), width), 1
            )
        total += repeats
    return total
