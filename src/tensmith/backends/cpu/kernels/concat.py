"""A concat of tensors in memory: one loop copies them all, from a table of their addresses and lengths.

Its formula would search for the part at each vector, and have code for every part.
"""

from tensmith.backends.cpu.kernels.builder import CpuBuilder
from tensmith.base.dtypes import int64, pointer
from tensmith.ir.expr.scalar import advance, expr, larger, smaller
from tensmith.ir.expr.size import ceil_div, estimate, product, variable
from tensmith.ir.schedule.lanes import Lanes, vector_loop
from tensmith.ops.movement import concat

TASK_ELEMENTS = 8192
FEWEST_COPIED = 4  # elements that lie together in a part. Fewer are better interleaved in registers
MOST_PARTS = 4096  # the table is on the stack


def is_plain_concat(kernel: CpuBuilder) -> bool:
    root = kernel.group.root
    if root.op is not concat or len(kernel.group.members) > 1 or len(root.inputs) > MOST_PARTS:
        return False
    length = estimate(product(root.shape[root.attributes["axis"] :]))
    return length > FEWEST_COPIED and all(map(kernel.is_in_order, root.inputs))


def concat_kernel(kernel: CpuBuilder) -> None:
    """From the joined axis on, each tensor is taken as one row. A task is a stretch of the result's row."""
    b, root = kernel.b, kernel.group.root
    axis, count, width = root.attributes["axis"], len(root.inputs), kernel.isa.lanes(root.dtype)
    addresses, ends = b.allocate(pointer, count, "addresses"), b.allocate(int64, count + 1, "ends")
    ends[0] = total = expr(0)
    for number, part in enumerate(root.inputs):
        addresses[number] = kernel.array(part).base
        ends[number + 1] = total = b.let(total + product(part.shape[axis:]))
    length = product(root.shape[axis:])
    with kernel.task_nest((product(root.shape[:axis]), ceil_div(length, TASK_ELEMENTS))) as (row, block):
        first, result = block * TASK_ELEMENTS, kernel.output.shifted(row * b.index(total, "length"))
        with b.loop(count, "part") as nth:
            start, end = ends[nth], ends[nth + 1]
            low, high = b.let(larger(start, first)), b.let(smaller(end, first + TASK_ELEMENTS))
            with b.if_(low < high):
                skipped = (end - start) * row + low - start
                source = b.array(advance(addresses[nth], skipped, root.dtype.itemsize), root.dtype)
                destination, copied = result.shifted(low), b.index(high - low, "copied")
                at = variable("at", copied)

                def copy(lanes: Lanes) -> None:
                    lanes.store(destination, at, lanes.load(source, at))

                vector_loop(b, at, copied, width, copy)
