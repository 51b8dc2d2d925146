"""Flash attention: both products and the softmax between them, a block of keys at a time.

    s = q @ k.T                 for each block of keys within the rows' mask bounds:
    p = softmax(f(s))     ->        for each tile of rows:
    y = p @ v                           s = q[tile] @ k[block].T
                                        the online softmax takes in f(s) and v[block]

The logits `f(s)` may be any elementwise formula, so any mask, scale or cap is part of the kernel.
"""

from abc import ABC, abstractmethod

from tensmith.backends.cpu.kernels.attention.mask_bounds import MaskBounds, Span
from tensmith.backends.cpu.kernels.attention.online_softmax import OnlineSoftmax
from tensmith.backends.cpu.kernels.attention.operands import Operands
from tensmith.backends.cpu.kernels.attention.products import MOST_STREAMED_ROWS, Packed, Products, Streamed
from tensmith.backends.cpu.kernels.attention.rounded_products import Rounded, gains_by_rounding
from tensmith.backends.cpu.kernels.attention.whole_rows import whole_rows_kernel
from tensmith.backends.cpu.kernels.builder import CACHE_LINE, CpuBuilder
from tensmith.backends.cpu.kernels.even_split import split_evenly
from tensmith.backends.cpu.kernels.gemm.microkernel import Rows
from tensmith.compiler.passes.softmax_form import Softmax, find_softmax
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import equal, expr, select
from tensmith.ir.expr.size import Size, at_most, ceil_div, maximum, minimum, round_up
from tensmith.ops.reduction import reduce

# Up to these, packing costs more than it saves. The second is for groups with enough heads to fill a tile.
FEW_ROWS = 8, 16
WANTED_TASKS = 16
# Under the usual count, packing shows, so that is only for want of tasks. Over the largest, rows leave L2.
TASK_TILES = 8, 24, 64
SPLIT_KEYS = 128  # enough keys to pay for merging a row's splits


def attention_kernel(kernel: CpuBuilder) -> None:
    nodes = kernel.group.row_reduction
    form = find_softmax(nodes[-1])
    if form is None or {node for node in nodes if node.op is reduce} != {form.row_max, form.row_sum}:
        whole_rows_kernel(kernel)
        return
    operands = Operands(kernel)
    streams = all(map(operands.lies_by_key, (operands.qk, operands.pv)))
    few = max(operands.group_size, FEW_ROWS[operands.group_size >= MOST_STREAMED_ROWS]) if streams else 0
    plans: list[_Plan] = []
    if streams and not at_most(few + 1, operands.rows):
        plans.append(_SplitKV(operands, form, minimum(operands.rows, few)))
    if not plans or not at_most(operands.rows, few):
        plans.append(_QueryBlocks(operands, form, few + 1))
    many = minimum(maximum(operands.rows - few, 0), 1)
    with kernel.task_loop(plans[0].tasks + many * (plans[-1].tasks - plans[0].tasks)) as task:
        if len(plans) == 1:
            plans[0].emit(task)
            return
        with kernel.b.if_(equal(many, 0)):
            plans[0].emit(task)
        with kernel.b.else_():
            plans[1].emit(task)


class _Plan(ABC):
    """A way to cut the work into tasks, each of which has `rows` rows at most."""

    tasks: Size

    def __init__(self, products: Products, form: Softmax, rows: Size, *, bounds_scores: bool) -> None:
        self.products, self.operands = products, products.operands
        self.kernel, self.b, operands = products.kernel, products.b, products.operands
        self.bounds = MaskBounds(operands, form.logits, rows, bounds_scores=bounds_scores)
        self.softmax = OnlineSoftmax(operands, form, self.bounds.logits, products.granule)
        # The extra line keeps rows from sharing a cache set.
        pitch = products.block + self.softmax.width + CACHE_LINE // operands.dtype.itemsize
        self._scores = self._scratch(products.height, pitch)
        self._queries = self._scratch(rows + products.height, operands.query_pitch)

    @abstractmethod
    def emit(self, task: Size) -> None: ...

    def _scratch(self, rows: Size, pitch: Size) -> Rows:
        return Rows(self.kernel.scratch(self.operands.dtype, rows * pitch), pitch)

    def _start(self, group: Size, top: Size, height: Size, states: Rows) -> Span:
        """Get a task's rows ready, and give the keys that they see."""
        find_bounds = self.bounds.finder(group)
        with self.b.loop(height, "row") as row:
            index = self.operands.index(group, self.b.index(top + row, "row"))
            self.operands.copy_query(index, self._queries[row])
            find_bounds(row, index, self._queries[row])
            self.products.take_query(self._queries[row])
            self.softmax.start(states[row])
        return self.bounds.of(0, height, Span(0, self.operands.keys))

    def _attend(self, group: Size, top: Size, tiles: tuple[Size, Size], span: Span, states: Rows) -> None:
        """Add the keys in `span` to the states of some tiles, which start at row `top`."""
        b, products = self.b, self.products
        origin = b.index(products.origin(span), "origin")
        with b.loop(ceil_div(span.end - origin, products.block), "block") as number:
            start = b.index(origin + number * products.block, "start")
            first, end = maximum(start, span.first), minimum(start + products.block, span.end)
            block = Span(b.index(first, "first"), b.index(end, "end"))
            products.prepare(group, start, block)
            following = self._following(group, block, span)
            with b.loop(tiles[1], "tile") as nth:
                products.prefetch(*following, nth, tiles[1])
                row, height = products.tiles.part(b, tiles[0] + nth)
                own = b.index(row - top, "row")
                seen = self.bounds.of(own, height, block)
                with b.if_(expr(seen.first) < seen.end):
                    self._tile(group, (row, own, height), start, seen, states.beyond(own))

    def _following(self, group: Size, block: Span, span: Span) -> tuple[Size, Span]:
        """The group and the keys that this thread is likely to need after `block`."""
        b, groups, more = self.b, self.operands.groups, expr(block.end) < span.end
        first = b.index(select(more, block.end, 0), "first")
        group = b.index(select(more, group, minimum(group + 1, groups - 1)), "group", groups)
        return group, Span(first, minimum(first + self.products.block, span.end))

    def _tile(
        self, group: Size, rows: tuple[Size, Size, Size], start: Size, span: Span, states: Rows
    ) -> None:
        """`rows` is the tile's first row in its group, that row in its task, and its height."""
        b, (top, own, height) = self.b, rows
        scores = Rows(self._scores.first.shifted(-start), self._scores.pitch)
        self.products.score(group, start, span, height, self._queries.beyond(own), scores)
        # In two loops, so that no row waits for its own max.
        with b.loop(height, "row") as row:
            index = self.operands.index(group, b.index(top + row, "row"))
            self.softmax.find_max(states[row], index, scores[row], self.bounds.of(own + row, 1, span))
        with b.loop(height, "row") as row:
            self.softmax.exponentiate(states[row], scores[row], self.bounds.of(own + row, 1, span), span)
        self.products.add(group, start, span, height, scores, states)


class _QueryBlocks(_Plan):
    """For many rows, as in prefill. A task is a block of tiles of one group."""

    def __init__(self, operands: Operands, form: Softmax, fewest_rows: int) -> None:
        products = (Rounded if gains_by_rounding(operands) else Packed)(operands, fewest_rows)
        tiles = products.tiles.count
        fewest, usual, largest = TASK_TILES
        share = operands.groups * tiles // WANTED_TASKS
        most = minimum(maximum(share, minimum(maximum(2 * share, fewest), usual)), largest)
        self._blocks = split_evenly(tiles, most).for_threads(operands.kernel.threads, operands.groups)
        rows = minimum(tiles, most) * products.height
        super().__init__(products, form, rows, bounds_scores=True)
        self._states = self._scratch(rows, self.softmax.state_size)
        self.tasks = operands.groups * self._blocks.count

    def emit(self, task: Size) -> None:
        b, operands, blocks = self.b, self.operands, self._blocks.named(self.b)
        count = blocks.count
        group = b.index(task // count, "group", operands.groups)
        # Under a causal mask the last rows cost most, so they go first.
        tiles = blocks.part(b, b.index(count - 1 - task % count, "block"))
        top, height = self.products.tiles.span(b, *tiles)
        self._attend(group, top, tiles, self._start(group, top, height, self._states), self._states)
        with b.loop(height, "row") as row:
            self.softmax.finish(self._states[row], 1, 0, operands.index(group, b.index(top + row, "row")))


class _SplitKV(_Plan):
    """For few rows, as in decoding. A task is a split of one group's keys; the last to end merges them."""

    def __init__(self, operands: Operands, form: Softmax, rows: Size) -> None:
        super().__init__(Streamed(operands), form, rows, bounds_scores=False)
        # An even number, so that two threads can share an odd number of groups.
        wanted = round_up(WANTED_TASKS // maximum(operands.groups, 1), 2)
        self._splits = maximum(minimum(operands.keys // (2 * SPLIT_KEYS) * 2, wanted), 1)
        self.tasks = operands.groups * self._splits
        self._stride = rows * self.softmax.state_size
        self._states = self.kernel.shared(operands.dtype, self.tasks * self._stride)

    def emit(self, task: Size) -> None:
        b, operands, size = self.b, self.operands, self.softmax.state_size
        splits, stride = b.index(self._splits, "splits", low=1), b.index(self._stride, "stride")
        group, split = unflatten(task, (operands.groups, splits))
        group = b.index(group, "group", operands.groups)
        states = Rows(self._states.shifted(task * stride), size)
        span = self._start(group, 0, operands.rows, states)
        if splits != 1:
            length = b.index(round_up(ceil_div(b.index(span.count), splits), self.softmax.width), "length")
            first = expr(span.first + split * length)
            span = span.clip(b, first, first + length)
        self._attend(group, 0, (0, self.products.tiles.count), span, states)

        begin, end = b.cell(expr(group), "begin"), b.cell(expr(group + 1), "end")
        if splits != 1:
            with b.if_(expr(splits) > 1):
                begin.value = end.value = 0
                with self.kernel.after_all_tasks():
                    end.value = operands.groups
        with (
            b.loop(b.index(end.value), "group", begin=b.index(begin.value), within=operands.groups) as done,
            b.loop(operands.rows, "row") as row,
        ):
            state = self._states.shifted(done * splits * stride + row * size)
            self.softmax.finish(state, splits, stride, operands.index(done, row))
