"""Non-maximum suppression: keeps the best boxes that do not overlap better ones."""

from tensmith.base.dtypes import boolean, int64
from tensmith.ir.expr.formula import Tensor
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import Expr, expr, larger, smaller
from tensmith.ir.expr.size import product
from tensmith.ir.graph.node import Node, require, require_equal
from tensmith.ir.graph.types import TensorType
from tensmith.ir.schedule.lanes import SCALAR
from tensmith.ops.creation import scalar
from tensmith.ops.data_sizes import nonzero
from tensmith.ops.elementwise import less_equal
from tensmith.ops.indexing import gather_nd
from tensmith.ops.movement import concat, reshaped
from tensmith.ops.ordering import merge_sort
from tensmith.ops.routine import Loops, routine

Box = list[tuple[Expr, Expr]]  # the low and the high end along each axis


def _ranks_type(boxes: Tensor, scores: Tensor, *limits: Tensor, centred: bool) -> TensorType:
    require(boxes.rank == scores.rank == 3, "the boxes and the scores need three axes")
    for own, wanted in zip(boxes.shape, (scores.shape[0], scores.shape[2], 4)):
        require_equal(own, wanted, "the boxes' sizes and those that the scores imply")
    return TensorType(int64, scores.shape)


def _overlap_exceeds(a: Box, b: Box, threshold: Expr) -> Expr:
    def area(box: Box) -> Expr:
        height, width = (larger(high - low, 0) for low, high in box)
        return height * width

    shared = area([(larger(p[0], q[0]), smaller(p[1], q[1])) for p, q in zip(a, b)])
    return (shared > 0) & (shared / (area(a) + area(b) - shared) > threshold)


@routine(_ranks_type)
def rank_boxes(kernel: Loops, node: Node) -> None:
    """For each image and class, the boxes that are kept, best first, and then -1."""
    b, (boxes, scores, *limits), count = kernel.b, node.inputs, node.shape[2]
    order = kernel.scratch(int64, 2 * count)
    with kernel.task_loop(product(node.shape[:2])) as task:
        most, overlap, *least = (kernel.read(limit, (), SCALAR) for limit in limits)
        place, kept = unflatten(task, node.shape[:2]), kernel.output.shifted(task * count)

        def score(number: Expr) -> Expr:
            return kernel.read(scores, (*place, b.index(number, "box", count)), SCALAR)

        def box(number: Expr) -> Box:
            at = b.index(number, "box", count)
            values = [kernel.read(boxes, (place[0], at, j), SCALAR) for j in range(4)]
            if node.attributes["centred"]:
                return [(centre - size / 2, centre + size / 2) for centre, size in zip(values, values[2:])]
            return [(smaller(*ends), larger(*ends)) for ends in zip(values, values[2:])]

        candidates, found, clear = b.cell(expr(0)), b.cell(expr(0)), b.cell(expr(True, boolean))
        with b.loop(count) as i:
            kept[i] = -1
            with b.if_(score(expr(i)) > least[0] if least else expr(True, boolean)):
                order[candidates.value] = i
                candidates.value += 1
        length = b.index(candidates.value)
        ordered = merge_sort(b, order, length, lambda first, second: score(first) > score(second))
        with b.loop(length) as i:
            with b.if_(found.value >= most):
                b.break_()
            own, clear.value = box(ordered[i]), True
            with b.loop(b.index(found.value), "j") as j, b.if_(_overlap_exceeds(own, box(kept[j]), overlap)):
                clear.value = False
                b.break_()
            with b.if_(clear.value):
                kept[found.value] = ordered[i]
                found.value += 1


def suppress(boxes: Node, scores: Node, most: Node, overlap: Node, least: Node | None, centred: bool) -> Node:
    """A row of image, class and box for each that is kept: at most `most` a class, scoring above `least`."""
    ranks = rank_boxes(boxes, scores, most, overlap, *filter(None, [least]), centred=centred)
    columns = [reshaped(each, (each.size, 1)) for each in nonzero(less_equal(scalar(0, int64), ranks))]
    chosen = gather_nd(ranks, concat(*columns, axis=1), batch_axes=0)
    return concat(*columns[:2], reshaped(chosen, columns[0].shape), axis=1)
