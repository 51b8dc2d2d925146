"""Depthwise convolution: channels fill the vectors, and a run of neighbouring pixels shares each load."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from tensmith.compiler.kernels.kernel import KernelBuilder
from tensmith.compiler.ops.contraction import conv
from tensmith.compiler.ops.windows import Window
from tensmith.ir.expr.formula import all_of
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import Const, fma, in_range, less, select
from tensmith.ir.expr.size import Size, at_most, ceil_div, estimate, maximum, minimum, product, variable
from tensmith.ir.graph.evaluate import static_shape
from tensmith.ir.graph.node import Node
from tensmith.ir.schedule.lanes import Lanes, vector_loop

MOST_PIXELS = 8
MOST_UNROLLED_EDGES = 2
TASK_VECTORS = 4  # of channels, where there is only one line for the threads to share


def is_depthwise(node: Node) -> bool:
    if node.op is not conv or node.rank < 3:
        return False
    depth, filters = node.inputs[1].shape[-2:]
    return depth == 1 and filters == node.attributes["groups"] > 1


def depthwise_kernel(kernel: KernelBuilder) -> None:
    """A task is one line of the result. Only the runs at its ends pay for padding."""
    b, node = kernel.b, kernel.group.product
    assert node is not None
    window: Window = node.attributes["windows"][-1]
    pixels = kernel.choices.number("pixels", *_run_lengths(window.count))
    runs = ceil_div(window.count, pixels)
    step, reach = pixels * window.stride, window.position(pixels - 1, window.size - 1)
    inside_from = minimum(ceil_div(maximum(window.before, 0), step), runs)
    inside_to = minimum(ceil_div(node.inputs[0].shape[-2] - reach, step), window.count // pixels)
    inside_to = maximum(inside_to, inside_from)
    vectors = -(-estimate(node.shape[-1]) // kernel.lanes_of(node.dtype))
    share = vectors if estimate(product(node.shape[1:-2])) > 1 else TASK_VECTORS
    tasks = (*node.shape[:-2], ceil_div(vectors, share))
    with kernel.task_loop(product(tasks)) as task:
        *line, part = unflatten(task, tasks)
        emit = partial(_run, kernel, node, line, (part * share, share), pixels)
        for begin, end, inside in (
            (0, inside_from, False),
            (inside_from, inside_to, True),
            (inside_to, runs, False),
        ):
            if (
                isinstance(begin, int)
                and isinstance(end, int)
                and not inside
                and end - begin <= MOST_UNROLLED_EDGES
            ):
                for edge in range(begin, end):
                    emit(edge * pixels, inside)
            elif begin != end:
                with b.loop(end, "run", begin=begin, within=runs) as run:
                    emit(run * pixels, inside)


def _run_lengths(count: Size) -> list[int]:
    """From the longest that wastes least at the end of a line."""
    line = estimate(count)
    return sorted(range(MOST_PIXELS, 0, -1), key=lambda length: -(-line // length) * (length + 2))[:3]


def _run(
    kernel: KernelBuilder,
    node: Node,
    line: Sequence[Size],
    vectors: tuple[Size, int],
    pixels: int,
    first: Size,
    inside: bool,
) -> None:
    b, (x, w) = kernel.b, node.inputs
    *outer, window = node.attributes["windows"]
    *outer_taps, taps, _, channels = static_shape(w.shape)
    channel, extent = variable("channel", channels), x.shape[-2]
    uses = defaultdict(list)  # the pixels and taps that need each column of the input
    for pixel in range(pixels):
        for tap in range(taps):
            uses[pixel * window.stride + tap * window.dilation].append((pixel, tap))

    def accumulate(lanes: Lanes) -> None:
        totals = [b.cell(Const(0, node.dtype, lanes.width), "sum") for _ in range(pixels)]
        with ExitStack() as loops:
            above = [loops.enter_context(b.loop(size, "tap")) for size in outer_taps]
            source = [each.position(step, tap) for each, step, tap in zip(outer, line[1:], above)]
            loops.enter_context(b.if_(all_of([*map(in_range, source, x.shape[1:]), less(0, extent)])))
            for distance in sorted(uses):
                column = window.position(first, 0) + distance
                if at_most(column, -1) or at_most(extent, column):
                    continue
                safe = column if inside else maximum(minimum(column, extent - 1), 0)
                value = kernel.read(x, (line[0], *source, safe, channel), lanes)
                if not inside:
                    value = select(in_range(column, extent), value, 0)
                for pixel, tap in uses[distance]:
                    weight = kernel.read(w, (*above, tap, 0, channel), lanes)
                    totals[pixel].value = fma(value, weight, totals[pixel].value)
        for pixel, total in enumerate(totals):
            with b.if_(less(0 if inside else first + pixel, 1 if inside else window.count)):
                kernel.finish_product((*line, first + pixel, channel), total.value, lanes)

    vector_loop(b, channel, channels, kernel.lanes_of(node.dtype), accumulate, vectors)
