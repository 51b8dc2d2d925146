"""Attention with a softmax: both products and all between them, a block of keys at a time.

The logits may be any elementwise formula of the scores, so any mask, scale or cap is part of the kernel.
"""

from abc import ABC, abstractmethod

from tensmith.backends.cpu.kernels.attention.mask_bounds import Reach, Span
from tensmith.backends.cpu.kernels.attention.online_softmax import RunningSoftmax
from tensmith.backends.cpu.kernels.attention.operands import Operands
from tensmith.backends.cpu.kernels.attention.products import MOST_STREAMED_ROWS, Packed, Products, Streamed
from tensmith.backends.cpu.kernels.attention.whole_rows import whole_rows_kernel
from tensmith.backends.cpu.kernels.builder import CACHE_LINE, CpuBuilder
from tensmith.backends.cpu.kernels.even_split import split_evenly
from tensmith.backends.cpu.kernels.gemm.microkernel import Rows
from tensmith.compiler.passes.softmax_form import Softmax, find_softmax
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import equal, expr, select
from tensmith.ir.expr.size import Size, at_most, ceil_div, maximum, minimum, round_up
from tensmith.ops.reduction import reduce

# Up to these, packing costs more than it saves. The second is for heads that share enough to fill a tile.
FEW_ROWS = 8, 16
WANTED_TASKS = 16
# Under the usual count, packing shows, so that is only for want of tasks. Over the largest, rows leave L2.
TASK_TILES = 8, 24, 64
PART_KEYS = 128  # enough keys to pay for merging a row's parts


def attention_kernel(kernel: CpuBuilder) -> None:
    group = kernel.group
    form = find_softmax(group.row_reduction[-1])
    if form is None or {node for node in group.row_reduction if node.op is reduce} != {form.peak, form.total}:
        whole_rows_kernel(kernel)
        return
    operands = Operands(kernel)
    streams = all(map(operands.lies_by_key, (operands.first, operands.second)))
    few = max(operands.sharing, FEW_ROWS[operands.sharing >= MOST_STREAMED_ROWS]) if streams else 0
    plans: list[_Plan] = []
    if streams and not at_most(few + 1, operands.rows):
        plans.append(_FewRows(operands, form, minimum(operands.rows, few)))
    if not plans or not at_most(operands.rows, few):
        plans.append(_ManyRows(operands, form, few + 1))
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

    def __init__(self, products: Products, form: Softmax, rows: Size, *, bounds_products: bool) -> None:
        self.products, self.operands = products, products.operands
        self.kernel, self.b, operands = products.kernel, products.b, products.operands
        self.reach = Reach(operands, form.logits, rows, bounds_products=bounds_products)
        self.softmax = RunningSoftmax(operands, form, self.reach.logits, products.granule)
        # The extra line keeps rows from sharing a cache set.
        pitch = products.block + self.softmax.width + CACHE_LINE // operands.dtype.itemsize
        self._scores = self._scratch(products.height, pitch)
        self._queries = self._scratch(rows + products.height, operands.query_pitch)

    @abstractmethod
    def emit(self, task: Size) -> None: ...

    def _scratch(self, rows: Size, pitch: Size) -> Rows:
        return Rows(self.kernel.scratch(self.operands.dtype, rows * pitch), pitch)

    def _start(self, group: Size, top: Size, height: Size, records: Rows) -> Span:
        """Get a task's rows ready, and give the keys that they see."""
        find_reach = self.reach.finder(group)
        with self.b.loop(height, "row") as row:
            index = self.operands.index(group, self.b.index(top + row, "row"))
            self.operands.copy_query(index, self._queries[row])
            find_reach(row, index, self._queries[row])
            self.softmax.start(records[row])
        return self.reach.of(0, height, Span(0, self.operands.keys))

    def _attend(self, group: Size, top: Size, tiles: tuple[Size, Size], span: Span, records: Rows) -> None:
        """Add the keys in `span` to the records of a run of tiles, which starts at row `top`."""
        b, products = self.b, self.products
        origin = b.index(products.origin(span), "origin")
        with b.loop(ceil_div(span.end - origin, products.block), "block") as number:
            start = b.index(origin + number * products.block, "start")
            first, end = maximum(start, span.first), minimum(start + products.block, span.end)
            block = Span(b.index(first, "first"), b.index(end, "end"))
            products.prepare(group, start, block)
            following = self._following(group, block, span)
            with b.loop(tiles[1], "tile") as turn:
                products.fetch(*following, turn, tiles[1])
                row, height = products.tiles.part(b, tiles[0] + turn)
                own = b.index(row - top, "row")
                seen = self.reach.of(own, height, block)
                with b.if_(expr(seen.first) < seen.end):
                    self._tile(group, (row, own, height), start, seen, records.beyond(own))

    def _following(self, group: Size, block: Span, span: Span) -> tuple[Size, Span]:
        """The group and the keys that this thread is likely to need after `block`."""
        b, groups, more = self.b, self.operands.groups, expr(block.end) < span.end
        first = b.index(select(more, block.end, 0), "first")
        group = b.index(select(more, group, minimum(group + 1, groups - 1)), "group", groups)
        return group, Span(first, minimum(first + self.products.block, span.end))

    def _tile(
        self, group: Size, rows: tuple[Size, Size, Size], start: Size, span: Span, records: Rows
    ) -> None:
        """`rows` is the tile's first row in its group, that row in its task, and its height."""
        b, (top, own, height) = self.b, rows
        scores = Rows(self._scores.first.shifted(-start), self._scores.pitch)
        self.products.score(group, start, span, height, self._queries.beyond(own), scores)
        # In two loops, so that no row waits for its own peak.
        with b.loop(height, "row") as row:
            index = self.operands.index(group, b.index(top + row, "row"))
            self.softmax.find_peak(records[row], index, scores[row], self.reach.of(own + row, 1, span))
        with b.loop(height, "row") as row:
            self.softmax.weigh(records[row], scores[row], self.reach.of(own + row, 1, span), span)
        self.products.add(group, start, span, height, scores, records)


class _ManyRows(_Plan):
    """A task is some tiles of one group."""

    def __init__(self, operands: Operands, form: Softmax, fewest_rows: int) -> None:
        products = Packed(operands, fewest_rows)
        tiles = products.tiles.count
        fewest, usual, largest = TASK_TILES
        share = operands.groups * tiles // WANTED_TASKS
        most = minimum(maximum(share, minimum(maximum(2 * share, fewest), usual)), largest)
        self._runs = split_evenly(tiles, most)
        rows = minimum(tiles, most) * products.height
        super().__init__(products, form, rows, bounds_products=True)
        self._records = self._scratch(rows, self.softmax.record_size)
        self.tasks = operands.groups * self._runs.count

    def emit(self, task: Size) -> None:
        b, operands, runs = self.b, self.operands, self._runs
        count = b.index(runs.count, "runs")
        group = b.index(task // count, "group", operands.groups)
        # Under a causal mask the last rows cost most, so they go first.
        tiles = runs.part(b, b.index(count - 1 - task % count, "run"))
        top, height = self.products.tiles.span(b, *tiles)
        self._attend(group, top, tiles, self._start(group, top, height, self._records), self._records)
        with b.loop(height, "row") as row:
            self.softmax.finish(self._records[row], 1, 0, operands.index(group, b.index(top + row, "row")))


class _FewRows(_Plan):
    """A task is a part of one group's keys, for all of its rows. The last task to end merges the parts."""

    def __init__(self, operands: Operands, form: Softmax, rows: Size) -> None:
        super().__init__(Streamed(operands), form, rows, bounds_products=False)
        # An even number, so that two threads can share an odd number of groups.
        wanted = round_up(WANTED_TASKS // maximum(operands.groups, 1), 2)
        self._parts = maximum(minimum(operands.keys // (2 * PART_KEYS) * 2, wanted), 1)
        self.tasks = operands.groups * self._parts
        self._stride = rows * self.softmax.record_size
        self._records = self.kernel.shared(operands.dtype, self.tasks * self._stride)

    def emit(self, task: Size) -> None:
        b, operands, size = self.b, self.operands, self.softmax.record_size
        parts, stride = b.index(self._parts, "parts", low=1), b.index(self._stride, "stride")
        group, part = unflatten(task, (operands.groups, parts))
        group = b.index(group, "group", operands.groups)
        records = Rows(self._records.shifted(task * stride), size)
        span = self._start(group, 0, operands.rows, records)
        if parts != 1:
            length = b.index(round_up(ceil_div(b.index(span.count), parts), self.softmax.width), "length")
            first = expr(span.first + part * length)
            span = span.clip(b, first, first + length)
        self._attend(group, 0, (0, self.products.tiles.count), span, records)

        begin, end = b.cell(expr(group), "begin"), b.cell(expr(group + 1), "end")
        if parts != 1:
            with b.if_(expr(parts) > 1):
                begin.value = end.value = 0
                with self.kernel.after_all_tasks():
                    end.value = operands.groups
        with (
            b.loop(b.index(end.value), "group", begin=b.index(begin.value), within=operands.groups) as done,
            b.loop(operands.rows, "row") as row,
        ):
            record = self._records.shifted(done * parts * stride + row * size)
            self.softmax.finish(record, parts, stride, operands.index(done, row))
