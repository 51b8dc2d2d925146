"""A language model's products, whose sums have the same bits however many rows there are.

GEMM splits its sums to suit the count of rows. So here one kernel holds GEMV for tiles of several sizes,
which all sum in one order, and the count of rows picks the tile.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tensmith.backends.cuda.kernels.builder import GpuBuilder
from tensmith.backends.cuda.kernels.gemm.gemv import THREADS, Gemv, vector_width
from tensmith.backends.cuda.kernels.gemm.problems import Problem, expert_problem
from tensmith.base.dtypes import uint8
from tensmith.ir.expr.index import Index
from tensmith.ir.expr.scalar import Expr, equal, expr, not_equal
from tensmith.ir.expr.size import Poly, Size, at_most, maximum, minimum, variable
from tensmith.ir.graph.node import Node
from tensmith.ir.schedule.lanes import SCALAR

_TILE_ROWS = 8
_SINGLE_ROWS = 2  # for each matrix. So few are better off apart, and share the weights through L2
_FEW_TILES = 4  # of rows. With no more, a small weight needs narrow tiles to fill the GPU
_RESIDENT = 3  # blocks, which leaves a thread 168 registers


def is_in_order(node: Node) -> bool:
    """A CPU multiplies rounded operands in integers, whose sums need no such mark."""
    coding = node.attributes.get("coding")
    return bool(node.attributes.get("in_order") or (coding and coding.rounds))


def in_order_kernel(kernel: GpuBuilder, problem: Problem) -> None:
    single, widest = Gemv(kernel, problem, rows=1), _widest(problem)
    forms = [(_SINGLE_ROWS, single)]
    if single.columns < widest:
        forms.append((_FEW_TILES * _TILE_ROWS, Gemv(kernel, problem, THREADS, _TILE_ROWS, single.columns)))
    _emit(kernel, problem.rows, forms, Gemv(kernel, problem, THREADS, _TILE_ROWS, widest))


def expert_kernel(kernel: GpuBuilder, node: Node) -> None:
    expert = variable("expert", node.attributes["experts"])
    problem = expert_problem(kernel, node, expert)
    forms: list[tuple[int, Gemv]] = [
        (_SINGLE_ROWS * node.attributes["experts"], _ByExpert(kernel, problem, expert, 1, 0))
    ]
    _emit(kernel, problem.rows, forms, _ByExpert(kernel, problem, expert, _TILE_ROWS, _widest(problem)))


def _widest(problem: Problem) -> int:
    """The most columns whose decoded vectors fit in a thread's registers, beside its sums."""
    return 4 if vector_width(problem) <= 8 else 2


def _emit(kernel: GpuBuilder, rows: Size, forms: list[tuple[int, Gemv]], last: Gemv) -> None:
    """Each of `forms` comes with the most rows that it serves, in ascending order. `last` serves more."""
    last = next((form for most, form in forms if at_most(rows, most)), last)
    forms = [(most, form) for most, form in forms if not (at_most(rows, most) or at_most(most + 1, rows))]
    blocks = last.blocks
    for most, form in reversed(forms):
        is_more = minimum(maximum(rows - most, 0), 1)
        blocks = is_more * blocks + (1 - is_more) * form.blocks
    kernel.launch(blocks, THREADS, _RESIDENT)
    memory = kernel.shared_memory(uint8, max(form.shared_bytes for form in (last, *dict(forms).values())))
    with ExitStack() as branches:
        for most, form in forms:
            with kernel.b.if_(expr(rows) <= most):
                form.emit(memory)
            branches.enter_context(kernel.b.else_())
        last.emit(memory)


class _ByExpert(Gemv):
    """Rows are sorted by expert, so a tile mostly meets one, and reads the weights of no other."""

    def __init__(self, kernel: GpuBuilder, problem: Problem, expert: Poly, rows: int, columns: int) -> None:
        super().__init__(kernel, problem, THREADS, rows, columns)
        self._expert, self._chosen = expert, kernel.array(problem.node.inputs[-1])

    @contextmanager
    def _each_matrix(self, rows: list[Size]) -> Iterator[None]:
        b, last = self._b, self._b.cell(expr(-1, self._chosen.dtype), "last")
        with b.loop(rows[-1] + 1, "row", begin=rows[0]) as row:
            chosen = self._chosen[row]
            with b.if_(not_equal(chosen, last.value)):
                last.value = chosen
                b.bind(self._expert, chosen)
                yield

    def _finish(self, index: Index, value: Expr) -> None:
        with self._b.if_(equal(self._chosen[index[0]], self._expert)):
            self._kernel.write(index, value, SCALAR)
