"""How the CPU reads attention's queries, keys and values."""

from tensmith.backends.cpu.kernels.builder import CACHE_LINE, CpuBuilder
from tensmith.backends.cpu.kernels.gemm.problems import Matmul
from tensmith.compiler.fusion.group import read_index
from tensmith.compiler.kernels.builder import immediate
from tensmith.compiler.kernels.heads import Heads
from tensmith.ir.expr.formula import data_indices
from tensmith.ir.expr.index import Index
from tensmith.ir.expr.scalar import Expr, select, splat
from tensmith.ir.expr.size import Size, round_up, variable
from tensmith.ir.loop.builder import Array
from tensmith.ir.schedule.lanes import Lanes, vector_loop


class Operands(Heads):
    def __init__(self, kernel: CpuBuilder) -> None:
        super().__init__(kernel)
        assert kernel.group.scores is not None and kernel.group.product is not None
        self.kernel, self.dtype = kernel, kernel.group.scores.dtype
        self.qk = Matmul(kernel, kernel.group.scores, merge_rows=False)  # queries by keys
        self.pv = Matmul(kernel, kernel.group.product, merge_rows=False)  # probabilities by values
        self.lanes = kernel.isa.lanes(self.dtype)
        self.query_pitch = round_up(self.depth, self.lanes)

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
        offsets, k, column = self.offsets(problem.right, variable("batch", problem.batches))
        lanes = Lanes.covering(k if problem is self.qk else column, self.lanes)
        return all(map(lanes.is_contiguous, offsets))


def padded(value: Expr, lanes: Lanes, filler: float = 0) -> Expr:
    """A whole vector, with `filler` in the inactive lanes."""
    return select(lanes.active, splat(value, lanes.width), filler)
