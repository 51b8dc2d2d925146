"""A plain LSTM or GRU so narrow that launching a step's kernels would take longer than running them."""

from collections.abc import Callable, Sequence
from functools import partial

from tensmith.ir.expr.formula import Tensor
from tensmith.ir.expr.scalar import Expr, fma, primitive, splat
from tensmith.ir.expr.size import Size, at_most, product, round_up, variable
from tensmith.ir.graph.node import Node
from tensmith.ir.graph.types import TensorType
from tensmith.ir.loop.builder import Array
from tensmith.ir.schedule.lanes import Lanes, vector_loop
from tensmith.ops.movement import row, sliced
from tensmith.ops.recurrent import Cell
from tensmith.ops.routine import Loops, routine

WIDEST = 64  # beyond this, the rows of a batch gain more by sharing the weights in a GEMM
LANES = 16

_sigmoid, _tanh = partial(primitive, "sigmoid"), partial(primitive, "tanh")


def is_small(width: Size) -> bool:
    return at_most(1, width) and at_most(width, WIDEST)


class _Row:
    """The state of one row of the batch. Its memory is padded to whole vectors."""

    def __init__(self, kernel: Loops, node: Node, row: Size) -> None:
        self._kernel, self._row, self._width = kernel, row, node.shape[2]
        self._inputs, self._weights, self._bias = node.inputs[:3]
        self.column = variable("column", self._width)
        self.h, self.c, self.following = (
            kernel.scratch(node.dtype, round_up(self._width, LANES)) for _ in range(3)
        )

    def each_vector(self, *phases: Callable[[Lanes], None]) -> None:
        for phase in phases:
            vector_loop(self._kernel.b, self.column, self._width, LANES, phase)

    def lstm(self, time: Size, lanes: Lanes) -> None:
        *gates, fresh = self._sums(time, self.h, range(4), lanes)
        admit, show, keep = map(_sigmoid, gates)
        self.c[lanes.start] = c = keep * self.c.load(lanes.start, LANES) + admit * _tanh(fresh)
        self.following[lanes.start] = show * _tanh(c)

    def gru_with_late_reset(self, time: Size, lanes: Lanes) -> None:
        *products, recalled = self._products(self.h, range(3), lanes)
        update, reset = (_sigmoid(x + self._input(time, gate, lanes)) for gate, x in enumerate(products))
        self._blend(update, reset * recalled + self._input(time, 2, lanes), lanes)

    def gru_gates(self, time: Size, lanes: Lanes) -> None:
        """The state after its reset waits in `c`, and the update gate in `following`."""
        update, reset = map(_sigmoid, self._sums(time, self.h, range(2), lanes))
        self.following[lanes.start], self.c[lanes.start] = update, reset * self.h.load(lanes.start, LANES)

    def gru_candidate(self, time: Size, lanes: Lanes) -> None:
        self._blend(self.following.load(lanes.start, LANES), self._sums(time, self.c, [2], lanes)[0], lanes)

    def _blend(self, update: Expr, fresh: Expr, lanes: Lanes) -> None:
        self.following[lanes.start] = (1 - update) * _tanh(fresh) + update * self.h.load(lanes.start, LANES)

    def _input(self, time: Size, gate: int, lanes: Lanes) -> Expr:
        return self._kernel.read(self._inputs, (time, self._row, gate * self._width + self.column), lanes)

    def _sums(self, time: Size, state: Array, gates: Sequence[int], lanes: Lanes) -> list[Expr]:
        return [
            x + self._input(time, gate, lanes) for gate, x in zip(gates, self._products(state, gates, lanes))
        ]

    def _products(self, state: Array, gates: Sequence[int], lanes: Lanes) -> list[Expr]:
        kernel, columns = self._kernel, [gate * self._width + self.column for gate in gates]
        totals = [kernel.b.cell(splat(kernel.read(self._bias, (at,), lanes), LANES)) for at in columns]
        with kernel.b.loop(self._width, "k") as k:
            for total, at in zip(totals, columns):
                total.value = fma(state[k], kernel.read(self._weights, (k, at), lanes), total.value)
        return [total.value for total in totals]


def _states_type(inputs: Tensor, weights: Tensor, bias: Tensor, *initial: Tensor, **_: bool) -> TensorType:
    return TensorType(inputs.dtype, (inputs.shape[0] + len(initial), *initial[0].shape))


@routine(_states_type, flops=lambda inputs, weights, *_, **__: 2 * product(inputs.shape) * weights.shape[0])
def recurrent_steps(kernel: Loops, node: Node) -> None:
    """Every step's output, and then the last state, which has two parts in an LSTM. A task is one row."""
    (inputs, _, _, *initial), (batch, width) = node.inputs, node.shape[1:]
    steps = inputs.shape[0]
    with kernel.task_loop(batch) as task:
        own = _Row(kernel, node, task)
        states = (own.h, own.c)[: len(initial)]
        gru = (
            [own.gru_with_late_reset] if node.attributes["late_reset"] else [own.gru_gates, own.gru_candidate]
        )

        def start(lanes: Lanes) -> None:
            for state, first in zip(states, initial):
                state[lanes.start] = splat(kernel.read(first, (task, own.column), lanes), LANES)

        def output(place: Size, state: Array, lanes: Lanes) -> None:
            offset = (place * batch + task) * width + own.column
            lanes.store(kernel.output, offset, state.load(lanes.start, LANES))

        def advance(time: Size, lanes: Lanes) -> None:
            own.h[lanes.start] = own.following.load(lanes.start, LANES)
            output(time, own.h, lanes)

        own.each_vector(start)
        with kernel.b.loop(steps, "step") as done:
            time = steps - 1 - done if node.attributes["backward"] else done
            own.each_vector(
                *(partial(phase, time) for phase in (*([own.lstm] if initial[1:] else gru), advance))
            )
        own.each_vector(*(partial(output, steps + place, state) for place, state in enumerate(states)))


def run_small(cell: Cell, inputs: Node, initial: list[Node], backward: bool) -> list[Node]:
    """What `run_steps` gives, for an LSTM or a GRU with the usual activations and no other options."""
    settings, steps = {"backward": backward, "late_reset": cell.late_reset}, inputs.shape[0]
    states = recurrent_steps(inputs, cell.weights, cell.bias, *initial, **settings)
    return [sliced(states, 0, 0, steps), *(row(states, steps + place) for place in range(len(initial)))]
