"""The default kernel where rows are padded with their own elements, by loop partitioning.

    for i < n + 2:                          y[0] = x[0]
        y[i] = x[clamp(i - 1)]      ->      for j < n: y[j + 1] = x[j]
                                            y[n + 1] = x[n - 1]

Within each part's bounds, the algebra simplifies the index by itself. But it cannot know that a symbolic row
is longer than its borders, so what lies within one row's length of the middle is a part too.
"""

from tensmith.backends.cpu.kernels.builder import CpuBuilder
from tensmith.compiler.fusion.group import Group, read_index
from tensmith.ir.expr.formula import index_variables
from tensmith.ir.expr.index import Index
from tensmith.ir.expr.scalar import equal
from tensmith.ir.expr.size import Size, Variable, at_most, ceil_div, leaves, maximum, minimum, variable
from tensmith.ir.graph.graph import reachable
from tensmith.ir.graph.node import Node
from tensmith.ir.schedule.lanes import SCALAR, Lanes, vector_loop
from tensmith.ops.movement import extend

TASK_VECTORS = 128
MOST_UNROLLED = 4  # elements of a border


def find_middle(group: Group) -> tuple[Size, Size] | None:
    """The start and length of the part of the result's rows that is no border."""
    root, index = group.root, index_variables(group.root.shape)
    if not any(node.op is extend for node in group.members) or not index or index[-1] == 0:
        return None
    if any(node.definition.reductions for node in group.members):
        return None
    middles = {
        (index[-1] - at[-1] + node.attributes["before"], node.inputs[0].shape[-1])
        for node, at in _padded_rows(group, index)
    }
    if len(middles) != 1:
        return None
    start, length = middles.pop()
    is_fixed = not any(isinstance(leaf, Variable) for leaf in leaves(start))
    return (
        (start, length)
        if is_fixed and at_most(0, start) and at_most(start + length, root.shape[-1])
        else None
    )


def _padded_rows(group: Group, index: Index) -> list[tuple[Node, Index]]:
    """The members that pad their last axis, and where the result's element at `index` reads them."""

    def reads(use: tuple[Node, Index]) -> list[tuple[Node, Index]]:
        node, at = use
        inner = (read for read in node.definition.reads if node.inputs[read.slot] in group.members)
        return [(node.inputs[read.slot], read_index(node, read, at)) for read in inner]

    uses = reachable([(group.root, index)], reads)
    return [(node, at) for node, at in uses if node.op is extend and node.attributes["axis"] == node.rank - 1]


def _read_nearby(kernel: CpuBuilder, index: Index, lanes: Lanes, is_left: bool) -> None:
    """Less than a row's length from the middle, a border's source takes no division."""
    for node, (*row, column) in _padded_rows(kernel.group, index):
        (x,), position = node.inputs, column - node.attributes["before"]
        end = 0 if is_left else x.shape[-1] - 1
        wrapped = position + x.shape[-1] if is_left else position - x.shape[-1]
        source = {"edge": end, "reflect": 2 * end - position, "wrap": wrapped}[node.attributes["mode"]]
        kernel.remember(node, (*row, column), lanes, kernel.read(x, (*row, source), lanes))


def borders_kernel(kernel: CpuBuilder, middle: tuple[Size, Size]) -> None:
    """A task is a stretch of a row's middle. The first of a row also does its borders."""
    b, root, (start, length) = kernel.b, kernel.group.root, middle
    width = min(kernel.isa.lanes(node.dtype) for node in kernel.group.members)
    blocks = maximum(ceil_div(length, TASK_VECTORS * width), 1)
    # Any other member, such as a padding with zeros, might guard a read that must not be made ahead of it.
    reads_all = all(node.op is extend or (node.op and node.op.elementwise) for node in kernel.group.members)
    with kernel.task_nest((blocks, *root.shape[:-1])) as (block, *row):

        def compute(column: Size, lanes: Lanes) -> None:
            kernel.write((*row, column), kernel.read(root, (*row, column), lanes), lanes)

        def part(first: Size, count: Size, window: tuple[Size, int] | None = None) -> None:
            at = variable("at", count)
            vector_loop(b, at, count, width, lambda lanes: compute(first + at, lanes), window)

        def border(first: Size, count: Size, is_left: bool) -> None:
            if isinstance(count, int) and count <= MOST_UNROLLED:
                for offset in range(count):
                    compute(first + offset, SCALAR)
                return
            if reads_all and not isinstance(length, int):
                near = b.index(minimum(count, maximum(length - 1, 0)), "near")
                at, count = variable("at", near), count - near
                column, first = (first + count + at, first) if is_left else (first + at, first + near)

                def nearby(lanes: Lanes) -> None:
                    _read_nearby(kernel, (*row, column), lanes, is_left)
                    compute(column, lanes)

                vector_loop(b, at, near, width, nearby)
            part(first, count)

        with b.if_(equal(block, 0)):
            border(0, start, is_left=True)
            border(start + length, root.shape[-1] - start - length, is_left=False)
        part(start, length, (block * TASK_VECTORS, TASK_VECTORS))
