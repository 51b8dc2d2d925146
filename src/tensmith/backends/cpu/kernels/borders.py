"""The default kernel where rows are padded with their own elements, by loop partitioning.

    for i < n + 2:                          y[0] = x[0]
        y[i] = x[clamp(i - 1)]      ->      for j < n: y[j + 1] = x[j]
                                            y[n + 1] = x[n - 1]

Nothing is rewritten here: within each part's bounds, the algebra simplifies the index by itself.
"""

from tensmith.backends.cpu.kernels.builder import CpuBuilder
from tensmith.compiler.fusion.group import Group, read_index
from tensmith.ir.expr.formula import index_variables
from tensmith.ir.expr.index import Index
from tensmith.ir.expr.scalar import equal
from tensmith.ir.expr.size import Size, Variable, at_most, ceil_div, leaves, maximum, variable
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

    def reads(use: tuple[Node, Index]) -> list[tuple[Node, Index]]:
        node, at = use
        inner = (read for read in node.definition.reads if node.inputs[read.slot] in group.members)
        return [(node.inputs[read.slot], read_index(node, read, at)) for read in inner]

    middles = set()
    for node, at in reachable([(root, index)], reads):
        if node.op is extend and node.attributes["axis"] == node.rank - 1:
            start = index[-1] - at[-1] + node.attributes["before"]
            middles.add((start, node.inputs[0].shape[-1]))
    if len(middles) != 1:
        return None
    start, length = middles.pop()
    is_fixed = not any(isinstance(leaf, Variable) for leaf in leaves(start))
    return (
        (start, length)
        if is_fixed and at_most(0, start) and at_most(start + length, root.shape[-1])
        else None
    )


def borders_kernel(kernel: CpuBuilder, middle: tuple[Size, Size]) -> None:
    """A task is a stretch of a row's middle. The first of a row also does its borders."""
    b, root, (start, length) = kernel.b, kernel.group.root, middle
    width = min(kernel.isa.lanes(node.dtype) for node in kernel.group.members)
    blocks = maximum(ceil_div(length, TASK_VECTORS * width), 1)
    with kernel.task_nest((blocks, *root.shape[:-1])) as (block, *row):

        def compute(column: Size, lanes: Lanes) -> None:
            kernel.write((*row, column), kernel.read(root, (*row, column), lanes), lanes)

        def part(first: Size, count: Size, window: tuple[Size, int] | None = None) -> None:
            at = variable("at", count)
            vector_loop(b, at, count, width, lambda lanes: compute(first + at, lanes), window)

        with b.if_(equal(block, 0)):
            for first, count in ((0, start), (start + length, root.shape[-1] - start - length)):
                if isinstance(count, int) and count <= MOST_UNROLLED:
                    for at in range(count):
                        compute(first + at, SCALAR)
                else:
                    part(first, count)
        part(start, length, (block * TASK_VECTORS, TASK_VECTORS))
