"""Attention's queries, keys and values, arranged as in grouped-query attention (GQA)."""

from tensmith.compiler.kernels.builder import KernelBuilder
from tensmith.ir.expr.index import Index, unflatten
from tensmith.ir.expr.size import Size, atom_of, leaves, product, terms, variable
from tensmith.ir.graph.node import Node
from tensmith.ir.schedule.lanes import SCALAR
from tensmith.ops.broadcasting import broadcast_index

LARGEST_GROUP = 128


class Heads:
    """A group is the query heads with the same keys and values. Its rows go by query, and then by head."""

    def __init__(self, kernel: KernelBuilder) -> None:
        scores, result = kernel.group.scores, kernel.group.product
        assert scores is not None and result is not None
        self._kernel, self._batch_shape, self._queries = kernel, scores.shape[:-2], scores.shape[-2]
        self.q, self.k, self.v = *scores.inputs, result.inputs[1]  # `k` is transposed
        self.keys, self.depth, self.width = scores.shape[-1], self.k.shape[-2], result.shape[-1]
        self.group_size = next(count for count in range(LARGEST_GROUP, 0, -1) if self._are_shared_by(count))
        self.groups = product(self._batch_shape) // self.group_size
        self.rows = self._queries * self.group_size

    def index(self, group: Size, row: Size) -> Index:
        """A row's place in the scores and in the result, less the last axis."""
        b = self._kernel.b
        head = b.index(row % self.group_size, "head", self.group_size)
        query = b.index(row // self.group_size, "query", self._queries)
        return (*unflatten(group * self.group_size + head, self._batch_shape), query)

    def query_index(self, group: Size, row: Size, column: Size) -> Index:
        size = self.group_size
        return self.operand_index(self.q, group * size + row % size, row // size, column)

    def key_index(self, group: Size, key: Size, column: Size) -> Index:
        return self.operand_index(self.k, group * self.group_size, column, key)

    def value_index(self, group: Size, key: Size, column: Size) -> Index:
        return self.operand_index(self.v, group * self.group_size, key, column)

    def operand_index(self, operand: Node, batch: Size, row: Size, column: Size) -> Index:
        shape = self._batch_shape
        return (*broadcast_index(unflatten(batch, shape), shape, operand.shape[:-2]), row, column)

    def offsets(self, operand: Node, batch: Size) -> tuple[list[Size], Size, Size]:
        """What reading any element of one of an operand's matrices touches, and that row and column."""
        row, column = variable("row", operand.shape[-2]), variable("column", operand.shape[-1])
        index = self.operand_index(operand, batch, row, column)
        return self._kernel.offsets(lambda probe: probe.read(operand, index, SCALAR)), row, column

    def _are_shared_by(self, count: int) -> bool:
        """Judged by the addresses that are read, so that a broadcast and a repeat are found alike."""
        batches = product(self._batch_shape)
        if count == 1 or any(coefficient % count for _, coefficient in terms(batches)):
            return count == 1
        head = variable("head", count)
        batch = variable("group", batches // count) * count + head
        offsets = (each for operand in (self.k, self.v) for each in self.offsets(operand, batch)[0])
        return not any(atom_of(head) in leaves(offset) for offset in offsets)
