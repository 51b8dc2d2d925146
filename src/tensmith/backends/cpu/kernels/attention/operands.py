"""Attention's queries, keys and values, arranged as in grouped-query attention (GQA)."""

from tensmith.backends.cpu.kernels.builder import CACHE_LINE, CpuBuilder
from tensmith.backends.cpu.kernels.gemm.problems import Matmul
from tensmith.compiler.fusion.group import read_index
from tensmith.compiler.kernels.builder import immediate
from tensmith.ir.expr.formula import data_indices
from tensmith.ir.expr.index import Index
from tensmith.ir.expr.scalar import Expr, select, splat
from tensmith.ir.expr.size import Size, atom_of, leaves, round_up, terms, variable
from tensmith.ir.loop.builder import Array
from tensmith.ir.schedule.lanes import SCALAR, Lanes, vector_loop

LARGEST_GROUP = 128


class Operands:
    """A group is the query heads with the same keys and values. Its rows go by query, and then by head."""

    def __init__(self, kernel: CpuBuilder) -> None:
        assert kernel.group.scores is not None and kernel.group.product is not None
        self.kernel, self.dtype = kernel, kernel.group.scores.dtype
        self.qk = Matmul(kernel, kernel.group.scores, merge_rows=False)  # queries by keys
        self.pv = Matmul(kernel, kernel.group.product, merge_rows=False)  # probabilities by values
        self.keys, self.depth, self.width = self.qk.columns, self.qk.depth, self.pv.columns
        self.lanes = kernel.isa.lanes(self.dtype)
        self.query_pitch = round_up(self.depth, self.lanes)
        self.group_size = next(count for count in range(LARGEST_GROUP, 0, -1) if self._are_shared_by(count))
        self.groups, self.rows = self.qk.batches // self.group_size, self.qk.rows * self.group_size

    def index(self, group: Size, row: Size) -> Index:
        """A row's place in the scores and in the result, less the last axis."""
        b = self.kernel.b
        head = b.index(row % self.group_size, "head", self.group_size)
        query = b.index(row // self.group_size, "query", self.qk.rows)
        return self.qk.result_index(group * self.group_size + head, query, 0)[:-1]

    def copy_query(self, index: Index, line: Array) -> None:
        k = variable("k", self.depth)

        def copy(lanes: Lanes) -> None:
            value = self.kernel.read(self.qk.left, self.qk.left_at((*index, k)), lanes)
            lanes.unmasked().store(line, k, padded(value, lanes))

        vector_loop(self.kernel.b, k, self.depth, self.lanes, copy)

    def key(self, group: Size, key: Size, k: Size, lanes: Lanes) -> Expr:
        return self.qk.right_matrix(group * self.group_size).element(self.kernel, k, key, lanes)

    def value(self, group: Size, key: Size, column: Size, lanes: Lanes) -> Expr:
        return self.pv.right_matrix(group * self.group_size).element(self.kernel, key, column, lanes)

    def prefetch(
        self, problem: Matmul, group: Size, key: Size, first: Size, count: int, level: int = 1
    ) -> None:
        """Start to fetch `count` numbers of a key or its value, if they come from one place in memory."""
        kernel, node = self.kernel, problem.right
        within = (first, key) if problem is self.qk else (key, first)
        index = problem.right_index(group * self.group_size, *within)
        while node in kernel.group.members:
            reads = [read for read in node.definition.reads if node.inputs[read.slot].size != 1]
            if len(reads) != 1 or any(map(data_indices, reads[0].index)):
                return
            node, index = node.inputs[reads[0].slot], read_index(node, reads[0], index)
        if not immediate(node):
            array, offset = kernel.locate(node, index)
            for at in range(0, count, CACHE_LINE // node.dtype.itemsize):
                kernel.b.prefetch(array.address(offset + at), level)

    def lies_by_key(self, problem: Matmul) -> bool:
        """Whether the numbers of one key, or of its value, are neighbours in memory."""
        offsets, k, column = self._offsets(problem, variable("batch", problem.batches))
        lanes = Lanes.covering(k if problem is self.qk else column, self.lanes)
        return all(map(lanes.is_contiguous, offsets))

    def _are_shared_by(self, count: int) -> bool:
        """Judged by the addresses that are read, so that a broadcast and a repeat are found alike."""
        if count == 1 or any(coefficient % count for _, coefficient in terms(self.qk.batches)):
            return count == 1
        head = variable("head", count)
        batch = variable("group", self.qk.batches // count) * count + head
        offsets = (each for problem in (self.qk, self.pv) for each in self._offsets(problem, batch)[0])
        return not any(atom_of(head) in leaves(offset) for offset in offsets)

    def _offsets(self, problem: Matmul, batch: Size) -> tuple[list[Size], Size, Size]:
        k, column = variable("k", problem.depth), variable("column", problem.columns)
        element = problem.right_matrix(batch).element
        return self.kernel.offsets(lambda probe: element(probe, k, column, SCALAR)), k, column


def padded(value: Expr, lanes: Lanes, filler: float = 0) -> Expr:
    """A whole vector, with `filler` in the inactive lanes."""
    return select(lanes.active, splat(value, lanes.width), filler)
