"""Pooling inside boxes, as detectors do. Images are `[batch, height, width, channels]`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from tensmith.base.dtypes import int64
from tensmith.ir.expr.formula import Tensor
from tensmith.ir.expr.index import Index, unflatten
from tensmith.ir.expr.scalar import Const, Expr, cast, equal, expr, larger, primitive, select, smaller
from tensmith.ir.expr.size import Size, minimum, product, variable
from tensmith.ir.graph.node import Node, require, require_at_most, require_equal
from tensmith.ir.graph.types import TensorType
from tensmith.ir.schedule.lanes import SCALAR, Lanes, vector_loop
from tensmith.ops.routine import Loops, routine

_LANES = 8


def _pooled_type(
    x: Tensor, boxes: Tensor, images: Tensor, *, bins: tuple[int, int], **_: object
) -> TensorType:
    """A box is `left, top, right, bottom`. `images` are its batch positions, which have been `checked`."""
    require((x.rank, boxes.rank, images.rank) == (4, 2, 1), "it needs images, a matrix of boxes and a vector")
    require(x.dtype is boxes.dtype and len(bins) == 2 and min(bins) > 0, f"it cannot make {list(bins)} bins")
    require_equal(boxes.shape[1], 4, "the length of a box and its corners' coordinates")
    require_equal(boxes.shape[0], images.shape[0], "the counts of boxes and of batch indices")
    require_at_most(minimum(boxes.shape[0], 1), product(x.shape[1:3]), "the image is empty")
    return TensorType(x.dtype, (boxes.shape[0], *bins, x.shape[3]))


class _Bin:
    """One task: all the channels of one bin of one box."""

    def __init__(self, kernel: Loops, node: Node, task: Size) -> None:
        self._kernel, (self._x, boxes, images) = kernel, node.inputs
        box, *self.place = unflatten(task, node.shape[:3])
        self._image = kernel.b.index(kernel.read(images, (box,), SCALAR), "image", self._x.shape[0])
        corners = [kernel.read(boxes, (box, j), SCALAR) * node.attributes["scale"] for j in range(4)]
        self.ends = ((corners[1], corners[3]), (corners[0], corners[2]))  # down, then across
        self._output = kernel.output.shifted(task * node.shape[3])

    def update(self, change: Callable[[Expr, Callable[[Index], Expr]], Expr]) -> None:
        """Replace each channel's result with `change(old, pixel)`. `pixel` reads at a row and a column."""
        channel = variable("c", self._x.shape[3])

        def step(lanes: Lanes) -> None:
            def pixel(at: Index) -> Expr:
                return self._kernel.read(self._x, (self._image, *at, channel), lanes)

            lanes.store(self._output, channel, change(lanes.load(self._output, channel), pixel))

        vector_loop(self._kernel.b, channel, self._x.shape[3], _LANES, step)


def _whole(value: Expr, low: Size, high: Size) -> Expr:
    """A float as an integer between the bounds. NaN gives the lower."""
    return cast(smaller(larger(expr(low, value.dtype), value), expr(high, value.dtype)), int64)


@contextmanager
def _samples(
    kernel: Loops, start: Expr, step: Expr, count: Expr, extent: Size, adaptive: bool
) -> Iterator[list[tuple[Size, Expr]]]:
    """Loop over a bin's samples along one axis, giving the two pixels around each and their weights."""
    b, first, steps = kernel.b, expr(0, step.dtype), _whole(count, 0, 1 << 20)
    if adaptive:  # samples are half a pixel apart or more, so those far outside a huge box can be skipped
        first = larger(first, primitive("floor", (-1 - start) / step) - 1)
        steps = _whole(count - first, 0, 2 * extent + 8)
    with b.loop(b.index(steps), "sample") as number:
        position = start + (first + number + 0.5) * step
        inside = cast((position >= -1) & (position <= extent), step.dtype)
        low = b.let(_whole(position, 0, extent - 1))
        fraction = select(low < extent - 1, larger(expr(0, step.dtype), position) - cast(low, step.dtype), 0)
        places = (b.index(place, "at", extent) for place in (low, smaller(low + 1, extent - 1)))
        yield list(zip(places, (b.let(inside * (1 - fraction)), b.let(inside * fraction))))


@routine(_pooled_type)
def roi_align(kernel: Loops, node: Node) -> None:
    """Combine `samples` bilinear samples a side in each bin, or about one a pixel if that is 0."""
    combiner: Literal["avg", "max"] = node.attributes["combiner"]
    samples, centred, dtype = node.attributes["samples"], node.attributes["centred"], node.dtype
    with kernel.task_loop(product(node.shape[:3])) as task:
        bin_, axes, counts = _Bin(kernel, node, task), [], []
        for (low, high), place, bins, extent in zip(
            bin_.ends, bin_.place, node.shape[1:], node.inputs[0].shape[1:]
        ):
            size = (high - low if centred else larger(high - low, 1)) / bins
            counts.append(expr(samples, dtype) if samples else primitive("ceil", size))
            start = low - 0.5 * centred + size * place
            axes.append(_samples(kernel, start, size / counts[-1], counts[-1], extent, not samples))
        bin_.update(lambda old, pixel: Const(0 if combiner == "avg" else dtype.limits[0], dtype))
        with axes[0] as rows, axes[1] as columns:

            def include(old: Expr, pixel: Callable[[Index], Expr]) -> Expr:
                for term in (pixel((y, x)) * (down * across) for y, down in rows for x, across in columns):
                    old = old + term if combiner == "avg" else larger(old, term)
                return old

            bin_.update(include)
        if combiner == "avg":
            bin_.update(lambda old, pixel: old / larger(counts[0] * counts[1], 1))
        else:
            bin_.update(lambda old, pixel: select(equal(old, dtype.limits[0]), 0, old))


@routine(_pooled_type)
def roi_pool(kernel: Loops, node: Node) -> None:
    """The largest pixel that each bin touches, or 0 if there is none. Boxes snap to whole pixels."""
    b = kernel.b
    with kernel.task_loop(product(node.shape[:3])) as task:
        bin_, spans = _Bin(kernel, node, task), []
        for ends, place, bins, extent in zip(bin_.ends, bin_.place, node.shape[1:], node.inputs[0].shape[1:]):
            low, high = (
                select(end < 0, primitive("ceil", end - 0.5), primitive("floor", end + 0.5)) for end in ends
            )
            size = larger(high - low + 1, 1) / bins
            bounds = (primitive("floor", size * place), primitive("ceil", size * (place + 1)))
            spans.append([b.let(_whole(bound + low, 0, extent)) for bound in bounds])
        (top, bottom), (left, right) = spans
        start = select((top < bottom) & (left < right), node.dtype.limits[0], expr(0, node.dtype))
        bin_.update(lambda old, pixel: start)
        with (
            b.loop(b.index(bottom), "y", begin=b.index(top)) as y,
            b.loop(b.index(right), "x", begin=b.index(left)) as x,
        ):
            bin_.update(lambda old, pixel: larger(old, pixel((y, x))))
