"""Convolutions whose groups are too small for a tile, of which the depthwise is the usual one.

Each thread takes a vector of filters at a few neighbouring pixels, which share their weights and most of
their input. Neighbouring threads take neighbouring filters.
"""

from tensmith.backends.cuda.gpus import VECTOR_BYTES
from tensmith.backends.cuda.kernels.alignment import aligned_width
from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.gemm.loading import converted
from tensmith.backends.cuda.kernels.gemm.operands import clamped, is_padded, is_within
from tensmith.base.dtypes import int32
from tensmith.ir.expr.formula import all_of, index_variables
from tensmith.ir.expr.index import Index, unflatten
from tensmith.ir.expr.scalar import Const, Expr, cast, expr, fma, select
from tensmith.ir.expr.size import Size, atom_of, ceil_div, estimate, product, variable
from tensmith.ir.graph.evaluate import static_shape
from tensmith.ir.graph.node import Node
from tensmith.ir.schedule.lanes import SCALAR, Lanes
from tensmith.ops.products import conv
from tensmith.ops.windows import Window

_SMALL_GROUP = 4  # filters, and channels
_MOST_UNROLLED = 25  # taps
_MOST_TAPS = 1024  # beyond which GEMM's split sums do better
_THREADS_TO_FILL = 512  # of a multiprocessor


def has_small_groups(node: Node) -> bool:
    if node.op is not conv or node.rank < 3 or node.attributes["groups"] == 1:
        return False
    *taps, depth, filters = static_shape(node.inputs[1].shape)
    is_small = max(depth, filters // node.attributes["groups"]) <= _SMALL_GROUP
    return is_small and estimate(product(taps)) * depth <= _MOST_TAPS


def depthwise_kernel(kernel: GpuBuilder, node: Node) -> None:
    b, (x, w), windows = kernel.b, node.inputs, node.attributes["windows"]
    *taps, depth, filters = static_shape(w.shape)
    total = node.dtype if node.dtype.itemsize >= 4 else int32
    filter_ = variable("filter", filters)
    first_channel = filter_ // (filters // node.attributes["groups"]) * depth
    width = _width(kernel, node, filter_, first_channel, VECTOR_BYTES // total.itemsize)
    enough = _THREADS_TO_FILL * kernel.gpu.multiprocessors * width
    run = kernel.choices.number("pixels", *[n for n in (4, 2) if estimate(node.size) >= n * enough], 1, 2, 4)

    extents = (*node.shape[:-2], ceil_div(node.shape[-2], run), filters // width)
    with kernel.each_thread(product(extents)) as position:
        *outer, last, vector = (
            b.index(expr(at), "i", n) for at, n in zip(unflatten(position, extents), extents)
        )
        lanes = Lanes(atom_of(filter_), vector * width, width)
        sums = [b.cell(Const(0, total, width), "sums") for _ in range(run)]
        rolled = next(n for n in range(len(taps) + 1) if estimate(product(taps[n:])) <= _MOST_UNROLLED)
        looped = (*taps[:rolled], depth)
        with b.if_(expr(x.size) > 0), b.loop(product(looped), "taps") as turn:
            *leading, channel = unflatten(turn, looped)
            seen: dict[Index, Expr] = {}
            for number in range(estimate(product(taps[rolled:]))):
                tap = (*leading, *unflatten(number, taps[rolled:]))
                weight = converted(kernel.read(w, (*tap, channel, filter_), lanes), total)
                for at, cell in enumerate(sums):
                    place = tuple(map(Window.position, windows, (*outer[1:], last * run + at), tap))
                    if place not in seen:
                        index = (outer[0], *place, first_channel + channel)
                        seen[place] = converted(_pixel(kernel, node, index, lanes, run), total)
                    cell.value = fma(seen[place], weight, cell.value)
        for at, cell in enumerate(sums):
            with b.if_(expr(last * run + at) < node.shape[-2]):
                step = b.index(expr(last * run + at), "step", node.shape[-2])
                kernel.finish_product((*outer, step, filter_), cast(cell.value, node.dtype), lanes)


def _pixel(kernel: GpuBuilder, node: Node, index: Index, lanes: Lanes, run: int) -> Expr:
    """In the padding it reads the nearest pixel and drops it, so that no read waits for a branch."""
    x = node.inputs[0]
    checked = [False, *map(is_padded, node.attributes["windows"], x.shape[1:]), False]
    checked[-2] |= node.shape[-2] % run != 0
    axes = list(zip(checked, index, x.shape))
    value = kernel.read(x, tuple(clamped(at, extent) if check else at for check, at, extent in axes), lanes)
    return select(all_of([is_within(at, extent) for check, at, extent in axes if check]), value, 0)


def _width(kernel: GpuBuilder, node: Node, filter_: Size, first_channel: Size, most: int) -> int:
    def accesses(probe: GpuBuilder) -> None:
        for operand, last in zip(node.inputs, (first_channel, filter_)):
            probe.read(operand, (*index_variables(operand.shape[:-1]), last), SCALAR)
        probe.finish_product((*index_variables(node.shape[:-1]), filter_), Const(0, node.dtype), SCALAR)

    return aligned_width(kernel.offsets(accesses), filter_, node.shape[-1], most)
