"""Non-maximum suppression: keeps the best boxes that do not overlap better ones."""

from tensmith.base.dtypes import boolean, int32, int64
from tensmith.ir.expr.formula import Tensor
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import Expr, any_lane, expr, iota, larger, smaller
from tensmith.ir.expr.size import ceil_div, minimum, product, round_up
from tensmith.ir.graph.node import Node, require, require_equal
from tensmith.ir.graph.types import TensorType
from tensmith.ir.schedule.lanes import SCALAR
from tensmith.ops.creation import scalar
from tensmith.ops.data_sizes import nonzero
from tensmith.ops.elementwise import less_equal
from tensmith.ops.indexing import gather_nd
from tensmith.ops.movement import concat, reshaped
from tensmith.ops.routine import Loops, routine
from tensmith.ops.sorting import RadixSorter, sort_key

TESTED = 16  # kept boxes that a candidate is compared with at once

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
    with kernel.task_loop(product(node.shape[:2])) as task:
        most, overlap, *least = (kernel.read(limit, (), SCALAR) for limit in limits)
        place, kept = unflatten(task, node.shape[:2]), kernel.output.shifted(task * count)
        sorter, found = RadixSorter(kernel, scores.dtype, count), b.cell(expr(0), "found")
        # Each coordinate of the kept boxes has an array, so that a vector of them is tested at once.
        ends = [[kernel.scratch(boxes.dtype, round_up(count, TESTED)) for _ in range(2)] for _ in range(2)]

        def box(number: Expr) -> Box:
            at = b.index(number, "box", count)
            values = [kernel.read(boxes, (place[0], at, j), SCALAR) for j in range(4)]
            if node.attributes["centred"]:
                return [(centre - size / 2, centre + size / 2) for centre, size in zip(values, values[2:])]
            return [(smaller(*pair), larger(*pair)) for pair in zip(values, values[2:])]

        with b.loop(count) as i:
            kept[i], score = -1, kernel.read(scores, (*place, i), SCALAR)
            sorter.offer(
                sort_key(score, descending=True), i, score > least[0] if least else expr(True, boolean)
            )
        sorter.sort()
        with b.loop(b.index(sorter.count.value)) as i:
            with b.if_(found.value >= most):
                b.break_()
            own, clear, others = box(sorter.places[i]), b.cell(expr(True, boolean)), b.index(found.value)
            with b.loop(ceil_div(others, TESTED), "j") as j:
                theirs = [(low.load(j * TESTED, TESTED), high.load(j * TESTED, TESTED)) for low, high in ends]
                exists = iota(TESTED, int32) < expr(minimum(others - j * TESTED, TESTED), int32)
                with b.if_(any_lane(exists & _overlap_exceeds(own, theirs, overlap))):
                    clear.value = False
                    b.break_()
            with b.if_(clear.value):
                kept[others], found.value = sorter.places[i], others + 1
                for (low, high), pair in zip(ends, own):
                    low[others], high[others] = pair


def suppress(boxes: Node, scores: Node, most: Node, overlap: Node, least: Node | None, centred: bool) -> Node:
    """A row of image, class and box for each that is kept: at most `most` a class, scoring above `least`."""
    ranks = rank_boxes(boxes, scores, most, overlap, *filter(None, [least]), centred=centred)
    columns = [reshaped(each, (each.size, 1)) for each in nonzero(less_equal(scalar(0, int64), ranks))]
    chosen = gather_nd(ranks, concat(*columns, axis=1), batch_axes=0)
    return concat(*columns[:2], reshaped(chosen, columns[0].shape), axis=1)
