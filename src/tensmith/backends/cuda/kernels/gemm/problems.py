"""Describes a matmul, a `linear` or a convolution as a batch of GEMMs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.gemm.coded import CodedWeight
from tensmith.backends.cuda.kernels.gemm.operands import (
    ByColumn,
    Elements,
    Matrix,
    PackedWeight,
    Patches,
)
from tensmith.backends.cuda.kernels.tensor_cores import TensorCoreDot
from tensmith.base.dtypes import DType, int32
from tensmith.ir.expr.index import Index, flatten, unflatten
from tensmith.ir.expr.size import Poly, Size, product, variable
from tensmith.ir.graph.evaluate import static_shape
from tensmith.ir.graph.node import Node
from tensmith.ir.loop.builder import Builder
from tensmith.ops.broadcasting import broadcast_index
from tensmith.ops.products import conv, matmul


@dataclass(frozen=True, eq=False)
class Problem:
    """For each batch, `[rows, depth]` by `[depth, columns]`."""

    node: Node
    batch: Size  # a variable, which the kernel binds, unless there is only one
    batches: Size
    rows: Size
    columns: Size
    depth: Size
    left: Matrix
    right: Matrix
    result_index: Callable[[Size, Size], Index]  # of a row and a column

    @property
    def total(self) -> DType:
        """The type of the sums. Narrow integers wrap when they are stored."""
        return self.node.dtype if self.node.dtype.itemsize >= 4 else int32

    @property
    def half(self) -> DType | None:
        """The type in which tensor cores multiply, if they do."""
        dot = self.node.attributes.get("dot")
        return dot.right if isinstance(dot, TensorCoreDot) else None

    def bind_batch(self, b: Builder, batch: Size) -> None:
        if isinstance(self.batch, Poly):
            b.bind(self.batch, batch)

    def staged_type(self, matrix: Matrix) -> DType:
        """How shared memory holds an operand. Rows of float32 are rounded only as they leave it."""
        return (
            self.total
            if self.half is None or (matrix is self.left and matrix.dtype is self.total)
            else self.half
        )


def problem_of(kernel: GpuBuilder, node: Node) -> Problem:
    return (_matmul if node.op is matmul else _convolution if node.op is conv else _linear)(kernel, node)


def _batch(batches: Size) -> Size:
    return 0 if batches == 1 else variable("batch", batches)


def _matmul(kernel: GpuBuilder, node: Node) -> Problem:
    a, b = node.inputs
    split, extents = node.rank - 2, (1,) * (node.rank - b.rank) + b.shape
    while split > 0 and extents[split - 1] == 1:  # axes that share one right matrix are just more rows
        split -= 1
    batches, rows = product(node.shape[:split]), product(node.shape[split:-1])
    batch, (depth, columns) = _batch(batches), b.shape[-2:]

    def result_index(row: Size, column: Size) -> Index:
        return (*unflatten(batch, node.shape[:split]), *unflatten(row, node.shape[split:-1]), column)

    def leading(operand: Node, row: Size) -> Index:
        return broadcast_index(result_index(row, 0)[:-2], node.shape[:-2], operand.shape[:-2])

    left = Elements(kernel, a, (rows, depth), lambda row, k: (*leading(a, row), *result_index(row, k)[-2:]))
    right: Matrix
    if kernel.is_weight(b):
        matrices, terms, lines = static_shape((product(b.shape[:-2]), depth, columns))
        packing = ByColumn(matrices, terms, lines, b.dtype.itemsize)
        right = PackedWeight(kernel, b, packing, flatten(leading(b, 0), b.shape[:-2]) * columns)
    else:
        right = Elements(kernel, b, (columns, depth), lambda column, k: (*leading(b, 0), k, column))
    return Problem(node, batch, batches, rows, columns, depth, left, right, result_index)


def _linear(kernel: GpuBuilder, node: Node) -> Problem:
    return _with_weight(kernel, node, node.inputs[1:], 0)


def expert_problem(kernel: GpuBuilder, node: Node, expert: Size) -> Problem:
    """As if all the rows of an `expert_linear` had chosen `expert`."""
    return _with_weight(kernel, node, node.inputs[1:-1], expert * node.shape[-1])


def _with_weight(kernel: GpuBuilder, node: Node, parts: Sequence[Node], first: Size) -> Problem:
    """The columns are the weight's rows from `first` on."""
    x = node.inputs[0]
    rows, columns, depth = product(node.shape[:-1]), node.shape[-1], x.shape[-1]

    def index(row: Size, last: Size) -> Index:
        return (*unflatten(row, node.shape[:-1]), last)

    right: Matrix
    if coding := node.attributes.get("coding"):
        right = CodedWeight(kernel, parts, coding, first)
    else:
        right = Elements(kernel, parts[0], (columns, depth), lambda column, k: (first + column, k))
    return Problem(node, 0, 1, rows, columns, depth, Elements(kernel, x, (rows, depth), index), right, index)


def _convolution(kernel: GpuBuilder, node: Node) -> Problem:
    """Each group is a batch."""
    w, groups = node.inputs[1], node.attributes["groups"]
    depth, filters = static_shape((product(w.shape[:-1]), w.shape[-1]))
    group, rows, columns = _batch(groups), product(node.shape[:-1]), filters // groups
    right: Matrix
    if kernel.is_weight(w):
        right = PackedWeight(kernel, w, ByColumn(1, depth, filters, w.dtype.itemsize), group * columns)
    else:
        right = Elements(
            kernel,
            w,
            (columns, depth),
            lambda column, k: (*unflatten(k, w.shape[:-1]), group * columns + column),
        )

    def result_index(row: Size, column: Size) -> Index:
        return (*unflatten(row, node.shape[:-1]), group * columns + column)

    left = Patches(kernel, node, (rows, depth), group)
    return Problem(node, group, groups, rows, columns, depth, left, right, result_index)
