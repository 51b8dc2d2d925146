"""Writes only the new part of an `overwrite`, so that the cost does not depend on the rest."""

from dataclasses import replace

from tensmith.compiler.kernels.builder import KernelBuilder
from tensmith.ir.expr.index import Index
from tensmith.ir.expr.size import Size, atom_of, maximum, variable
from tensmith.ir.schedule.lanes import Lanes
from tensmith.ops.movement import replaced


def overwrite_element(kernel: KernelBuilder, index: Index, lanes: Lanes) -> None:
    """`index` is in the update, the root's second operand."""
    root = kernel.group.root
    (_, update, *starts), axis = root.inputs, root.attributes["axis"]
    value = kernel.read(update, index, lanes)
    start: Size = root.attributes.get("start", 0)
    if starts:
        start, found = variable("start"), kernel.read(starts[0], index[: starts[0].rank], lanes)
        if found.lanes == 1:
            kernel.b.bind(start, found)
        else:
            lanes = replace(lanes, varying={**lanes.varying, atom_of(start): found})
    position = start + index[axis]
    if root.attributes.get("wraps"):
        position %= maximum(root.shape[axis], 1)
    kernel.write(replaced(index, axis, position), value, lanes)
