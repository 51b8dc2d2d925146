"""What support vector machines and nearest neighbours need beyond the ordinary operators."""

from tensmith.ir.expr.formula import Formula, Tensor, compute, sum_over
from tensmith.ir.expr.scalar import Expr, equal, expr, larger, select
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import Node, op, require, require_equal
from tensmith.ir.graph.types import TensorType
from tensmith.ops.routine import Loops, routine

_MOST_ROUNDS, _TOLERANCE = 100, 0.005  # LIBSVM's


@op
def squared_distances(x: Tensor, points: Tensor) -> Formula:
    """From each row of `x` to each column of `points`. As a matmul, that of near points would cancel."""
    require(x.rank == points.rank == 2, "the operands must be matrices")
    require_equal(x.shape[1], points.shape[0], "the points' numbers of features")

    def square(i: Size, j: Size, k: Size) -> Expr:
        difference = x[i, k] - points[k, j]
        return difference * difference

    shape = x.shape[0], points.shape[1]
    return compute(x.dtype, shape, lambda i, j: sum_over(x.shape[1:], lambda k: square(i, j, k)))


def _coupled_type(wins: Tensor, *, classes: int) -> TensorType:
    require_equal(wins.shape[1], classes * (classes - 1) // 2, "the numbers of pairs")
    return TensorType(wins.dtype, (wins.shape[0], classes))


@routine(_coupled_type)
def couple_pairs(kernel: Loops, node: Node) -> None:
    """Each class's probability, from those that i beats j for each i < j.

    It is Wu, Lin and Weng's second method: coordinate descent on `p Q p`, where `p` sums to 1. It stops far
    short of convergence, so the order of the updates and the tolerance are part of the answer.
    """
    b, count, zero = kernel.b, node.attributes["classes"], expr(0, node.dtype)
    q, gradient = kernel.scratch(node.dtype, count * count), kernel.scratch(node.dtype, count)
    with kernel.task_loop(node.shape[0]) as row:
        wins = kernel.array(node.inputs[0]).shifted(row * node.inputs[0].shape[1])
        p, pair = kernel.output.shifted(row * count), b.cell(expr(0))
        with b.loop(count) as i:
            p[i], q[i * count + i] = 1 / count, 0
        with b.loop(count) as i, b.loop(count, "j", begin=i + 1) as j:
            won = wins[pair.value]
            pair.value += 1
            q[i * count + i] += (1 - won) * (1 - won)
            q[j * count + j] += won * won
            q[i * count + j] = q[j * count + i] = -won * (1 - won)
        with b.loop(_MOST_ROUNDS, "round"):
            objective, worst = b.cell(zero), b.cell(zero)
            with b.loop(count) as i:
                gradient[i] = 0
                with b.loop(count, "j") as j:
                    gradient[i] += q[i * count + j] * p[j]
                objective.value += p[i] * gradient[i]
            with b.loop(count) as i:
                worst.value = larger(worst.value, abs(gradient[i] - objective.value))
            with b.if_(worst.value < _TOLERANCE / count):
                b.break_()
            with b.loop(count) as i:
                diagonal, slope = q[i * count + i], gradient[i]
                step = b.let((objective.value - slope) / diagonal)
                total = b.let(1 + step)
                objective.value = (objective.value + step * (step * diagonal + 2 * slope)) / total / total
                with b.loop(count, "j") as j:
                    gradient[j] = (gradient[j] + step * q[i * count + j]) / total
                    p[j] = (p[j] + select(equal(expr(i), j), step, 0)) / total
