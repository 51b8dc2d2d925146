"""Determinants, by elimination with row exchanges in float64."""

from tensmith.base.dtypes import float64
from tensmith.ir.expr.formula import Tensor
from tensmith.ir.expr.index import unflatten
from tensmith.ir.expr.scalar import cast, equal, expr, not_equal, select
from tensmith.ir.graph.node import Node, require, require_equal
from tensmith.ir.graph.types import TensorType
from tensmith.ir.schedule.lanes import SCALAR
from tensmith.ops.routine import Loops, routine


def _batch_type(x: Tensor) -> TensorType:
    require(x.rank >= 2 and x.dtype.is_float, "it needs matrices of floats")
    require_equal(x.shape[-2], x.shape[-1], "the sides of a matrix with a determinant")
    return TensorType(x.dtype, x.shape[:-2])


@routine(_batch_type)
def determinant(kernel: Loops, node: Node) -> None:
    b, (x,) = kernel.b, node.inputs
    n = x.shape[-1]
    a = kernel.scratch(float64, n * n)
    with kernel.task_loop(node.size) as task:
        with b.loop(n) as i, b.loop(n, "j") as j:
            a[i * n + j] = cast(kernel.read(x, (*unflatten(task, node.shape), i, j), SCALAR), float64)
        result, best = b.cell(expr(1, float64)), b.cell(expr(0))
        with b.loop(n, "k") as k:
            best.value = k
            with b.loop(n, begin=k) as i, b.if_(abs(a[i * n + k]) > abs(a[best.value * n + k])):
                best.value = i
            with b.loop(n, "j", begin=k) as j:
                a[k * n + j], a[best.value * n + j] = a[best.value * n + j], a[k * n + j]
            pivot = a[k * n + k]
            result.value *= select(equal(best.value, k), pivot, -pivot)
            with b.loop(n, begin=k + 1) as i, b.if_(not_equal(pivot, 0)):
                factor = b.let(a[i * n + k] / pivot)
                with b.loop(n, "j", begin=k + 1) as j:
                    a[i * n + j] -= factor * a[k * n + j]
        kernel.output[task] = cast(result.value, node.dtype)
