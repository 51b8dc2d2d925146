"""A product of a few rows with a matrix that is an input. Packing it would cost more than using it.

The time goes in reading the matrix, so it is read once, where it lies, as several long streams.
"""

from collections.abc import Callable
from functools import partial

from tensmith.backends.cpu.kernels.builder import CpuBuilder
from tensmith.backends.cpu.kernels.gemm.microkernel import STREAMS, Tile
from tensmith.backends.cpu.kernels.gemm.problems import Matmul
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import Const, Expr, fma, select, splat
from tensmith.ir.expr.size import Size, ceil_div, minimum, product, variable
from tensmith.ir.loop.builder import Array
from tensmith.ir.schedule.lanes import SCALAR, Lanes, across_lanes, vector_loop
from tensmith.ops.products import matmul

MOST_ROWS = 4
LEAST_SIDE, MOST_DEPTH = 32, 1 << 16  # a deeper sum is added up in blocks, as GEMM does
BLOCK_COLUMNS = 4096  # whose sums stay in cache
LEAST_SPLIT, MOST_SPLITS = 64, 16
AHEAD_BYTES = 2048  # the CPU's own prefetcher stops at the end of each page

Template = Callable[[], None]


def gemv_template(kernel: CpuBuilder) -> Template | None:
    """What writes the group's kernel, if it is such a product."""
    node = kernel.group.product
    if node is None or node.op is not matmul or kernel.is_weight(node.inputs[1]) or not node.dtype.is_float:
        return None
    problem = Matmul(kernel, node)
    rows, depth, columns = problem.rows, problem.depth, problem.columns
    if problem.dot or not (isinstance(rows, int) and isinstance(depth, int) and isinstance(columns, int)):
        return None
    if rows > MOST_ROWS or min(depth, columns) < LEAST_SIDE or depth > MOST_DEPTH:
        return None
    gemv, matrix = _Gemv(kernel, problem, rows, depth, columns), problem.right_matrix(0)
    k, column = variable("k", depth), variable("column", columns)
    offsets = kernel.offsets(lambda probe: matrix.element(probe, k, column, SCALAR))
    for axis, template in ((column, gemv.by_columns), (k, gemv.by_depth)):
        if all(Lanes.covering(axis, gemv.tile.lanes).is_contiguous(offset) for offset in offsets):
            return template
    return None


class _Gemv:
    def __init__(self, kernel: CpuBuilder, problem: Matmul, rows: int, depth: int, columns: int) -> None:
        self.kernel, self.b, self.problem = kernel, kernel.b, problem
        self.depth, self.columns, dtype = depth, columns, problem.node.dtype
        self.tile = Tile(dtype, rows, STREAMS, kernel.isa.lanes(dtype))
        self.zero = Const(0, dtype, self.tile.lanes)

    def by_depth(self) -> None:
        """Each column is contiguous, and gives a dot product. A stream goes through a vector of columns."""
        b, tile = self.b, self.tile
        shape = (self.problem.batches, ceil_div(self.columns, tile.width))
        k, column = variable("k", self.depth), variable("column", self.columns)
        with self.kernel.task_loop(product(shape)) as task:
            batch, panel = unflatten(task, shape)
            rows, sums = self._rows(batch), b.allocate(tile.dtype, tile.rows * tile.width, "sums")
            with b.loop(tile.lanes, "nth") as nth:
                places = [stream * tile.lanes + nth for stream in range(STREAMS)]
                spare = (minimum(panel * tile.width + place, self.columns - 1) for place in places)
                sources = [b.index(each, "column", self.columns) for each in spare]
                totals = [[b.cell(self.zero, "sum") for _ in rows] for _ in places]

                def step(lanes: Lanes) -> None:
                    lefts = [select(lanes.active, lanes.load(row, k), 0) for row in rows]
                    for source, cells in zip(sources, totals):
                        self._prefetch(batch, lanes.start, source)
                        right = b.let(select(lanes.active, self._right(batch, k, source, lanes), 0))
                        for left, total in zip(lefts, cells):
                            total.value = fma(left, right, total.value)

                vector_loop(b, k, self.depth, tile.lanes, step)
                for place, cells in zip(places, totals):
                    for row, total in enumerate(cells):
                        sums[row * tile.width + place] = across_lanes("sum", total.value)

            def total_at(row: Size, start: Size) -> Expr:
                return sums.load(row * tile.width + start - panel * tile.width, tile.lanes)

            finish = partial(self._finish, batch, column, total_at)
            vector_loop(b, column, self.columns, tile.lanes, finish, (panel * STREAMS, STREAMS))

    def by_columns(self) -> None:
        """Each step of the depth is contiguous. Tasks split the depth, and the last adds up their sums."""
        b, tile = self.b, self.tile
        vectors = -(-self.columns // tile.lanes)
        blocks = -(-self.columns // BLOCK_COLUMNS)
        block_vectors, pitch = -(-vectors // blocks), vectors * tile.lanes
        length = max(-(-self.depth // (max(MOST_SPLITS // blocks, 1) * STREAMS)) * STREAMS, LEAST_SPLIT)
        shape = (self.problem.batches, -(-self.depth // length), blocks)
        parts = self.kernel.shared(tile.dtype, shape[0] * shape[1] * tile.rows * pitch)
        column = variable("column", self.columns)
        with self.kernel.task_loop(product(shape)) as task:
            batch, split, block = unflatten(task, shape)
            rows, sums = self._rows(batch), parts.shifted((batch * shape[1] + split) * tile.rows * pitch)
            window = None if blocks == 1 else (block * block_vectors, block_vectors)

            def clear(lanes: Lanes) -> None:
                for row in range(tile.rows):
                    sums.store(row * pitch + lanes.start, self.zero)

            def add(steps: list[Size]) -> None:
                steps = [b.index(each, "k", self.depth) for each in steps]
                lefts = [[b.let(splat(row[k], tile.lanes)) for k in steps] for row in rows]

                def step(lanes: Lanes) -> None:
                    for k in steps:
                        self._prefetch(batch, k, lanes.start)
                    rights = [
                        b.let(select(lanes.active, self._right(batch, k, column, lanes), 0)) for k in steps
                    ]
                    for row, factors in enumerate(lefts):
                        total = sums.load(row * pitch + lanes.start, tile.lanes)
                        for left, right in zip(factors, rights):
                            total = fma(left, right, total)
                        sums.store(row * pitch + lanes.start, total)

                vector_loop(b, column, self.columns, tile.lanes, step, window)

            vector_loop(b, column, self.columns, tile.lanes, clear, window)
            count = b.index(minimum(self.depth - split * length, length), "count")
            with b.loop(count // STREAMS, "nth") as nth:
                add([split * length + stream * (count // STREAMS) + nth for stream in range(STREAMS)])
            if self.depth % STREAMS:
                with b.loop(count, "nth", begin=count // STREAMS * STREAMS) as nth:
                    add([split * length + nth])

            with self.kernel.after_all_tasks(), b.loop(shape[0], "batch") as each:

                def total_at(row: Size, start: Size) -> Expr:
                    total = b.cell(self.zero, "total")
                    with b.loop(shape[1], "split") as part:
                        place = ((each * shape[1] + part) * tile.rows + row) * pitch + start
                        total.value += parts.load(place, tile.lanes)
                    return total.value

                vector_loop(
                    b, column, self.columns, tile.lanes, partial(self._finish, each, column, total_at)
                )

    def _rows(self, batch: Size) -> list[Array]:
        rows = self.problem.tile_rows(self.tile, batch, 0)
        return [rows(0, row) for row in range(self.tile.rows)]

    def _right(self, batch: Size, k: Size, column: Size, lanes: Lanes) -> Expr:
        matrix = self.problem.right_matrix(batch)
        return splat(matrix.element(self.kernel, k, column, lanes), self.tile.lanes)

    def _prefetch(self, batch: Size, k: Size, column: Size) -> None:
        if place := self.problem.right_matrix(batch).place:
            array, offset = place(k, column)
            self.b.prefetch(array.address(offset + AHEAD_BYTES // array.dtype.itemsize), 2)

    def _finish(
        self, batch: Size, column: Size, total_at: Callable[[Size, Size], Expr], lanes: Lanes
    ) -> None:
        with self.b.loop(self.tile.rows, "row") as row:
            index = self.problem.result_index(batch, row, column)
            self.kernel.finish_product(index, total_at(row, lanes.start), lanes)
