"""A plain LSTM so narrow that launching a step's kernels would take longer than running them."""

from functools import partial

from tensmith.ir.expr.formula import Tensor
from tensmith.ir.expr.scalar import fma, primitive, splat
from tensmith.ir.expr.size import Size, at_most, product, round_up, variable
from tensmith.ir.graph.node import Node
from tensmith.ir.graph.types import TensorType
from tensmith.ir.loop.builder import Array
from tensmith.ir.schedule.lanes import Lanes, vector_loop
from tensmith.ops.elementwise import add
from tensmith.ops.movement import row, sliced
from tensmith.ops.recurrent import Cell
from tensmith.ops.routine import Loops, routine

WIDEST = 32  # beyond this, the rows of a batch gain more by sharing the weights in a GEMM
LANES = 16


def is_small(width: Size) -> bool:
    return at_most(1, width) and at_most(width, WIDEST)


def _states_type(inputs: Tensor, weights: Tensor, h: Tensor, c: Tensor, *, backward: bool) -> TensorType:
    return TensorType(h.dtype, (inputs.shape[0] + 2, *h.shape))


@routine(_states_type, flops=lambda inputs, weights, *_, **__: 2 * product(inputs.shape) * weights.shape[0])
def lstm_steps(kernel: Loops, node: Node) -> None:
    """Every step's output, and then the last output and cell. A task is all the steps of one row."""
    b, (inputs, weights, *initial), dtype = kernel.b, node.inputs, node.dtype
    steps, (batch, width) = inputs.shape[0], node.shape[1:]
    column = variable("column", width)
    with kernel.task_loop(batch) as task:
        h, c, following = (kernel.scratch(dtype, round_up(width, LANES)) for _ in range(3))

        def start(lanes: Lanes) -> None:
            for state, first in zip((h, c), initial):
                lanes.unmasked().store(state, column, kernel.read(first, (task, column), lanes))

        def output(place: Size, state: Array, lanes: Lanes) -> None:
            lanes.store(
                kernel.output, (place * batch + task) * width + column, state.load(lanes.start, LANES)
            )

        vector_loop(b, column, width, LANES, start)
        with b.loop(steps, "step") as done:
            time = steps - 1 - done if node.attributes["backward"] else done

            def step(lanes: Lanes) -> None:
                columns = [gate * width + column for gate in range(4)]
                sums = [b.cell(splat(kernel.read(inputs, (time, task, at), lanes), LANES)) for at in columns]
                with b.loop(width, "k") as k:
                    for total, at in zip(sums, columns):
                        total.value = fma(h[k], kernel.read(weights, (k, at), lanes), total.value)
                admit, show, keep = (primitive("sigmoid", total.value) for total in sums[:3])
                c[lanes.start] = cell = keep * c.load(lanes.start, LANES) + admit * primitive(
                    "tanh", sums[3].value
                )
                following[lanes.start] = show * primitive("tanh", cell)

            def advance(lanes: Lanes) -> None:
                h[lanes.start] = following.load(lanes.start, LANES)
                output(time, h, lanes)

            for phase in (step, advance):
                vector_loop(b, column, width, LANES, phase)
        for place, state in enumerate((h, c)):
            vector_loop(b, column, width, LANES, partial(output, steps + place, state))


def run_small_lstm(cell: Cell, inputs: Node, initial: list[Node], backward: bool) -> list[Node]:
    """What `run_steps` gives, for a cell with the usual activations and no options."""
    states, steps = (
        lstm_steps(add(inputs, cell.bias), cell.weights, *initial, backward=backward),
        inputs.shape[0],
    )
    return [sliced(states, 0, 0, steps), row(states, steps), row(states, steps + 1)]
