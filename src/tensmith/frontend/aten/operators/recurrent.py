"""`nn.LSTM`, `nn.GRU` and `nn.RNN`, each direction of each layer as one loop."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensmith.base.errors import UnsupportedError
from tensmith.frontend.aten.call import AtenCall, converts
from tensmith.ir.graph.node import Node
from tensmith.ops.activation import relu
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import add, sigmoid, tanh
from tensmith.ops.movement import concat, expand, moved, reshaped, row, sliced
from tensmith.ops.precision import convert, widen
from tensmith.ops.products import matmul
from tensmith.ops.recurrent import Activation, Cell, gru_step, lstm_step, rnn_step, run_steps
from tensmith.ops.small_recurrent import is_small, run_small


@dataclass(frozen=True)
class _Kind:
    step: Callable[..., list[Node]]
    gates: Sequence[int]  # where PyTorch keeps each of the step's
    activations: Sequence[Activation]


_KINDS = {
    "lstm": _Kind(lstm_step, (0, 3, 1, 2), (sigmoid, tanh, tanh)),
    "gru": _Kind(gru_step, (1, 0, 2), (sigmoid, tanh)),
    "rnn_tanh": _Kind(rnn_step, (0,), (tanh,)),
    "rnn_relu": _Kind(rnn_step, (0,), (relu,)),
}


def _direction(
    kind: _Kind, x: Node, parameters: Sequence[Node], state: list[Node], backward: bool
) -> list[Node]:
    """The parameters are two weights, perhaps their biases, and perhaps a projection of an LSTM's output."""
    width, paired = state[-1].shape[1], len(parameters) // 2 * 2
    for_input, for_state, *biases = (
        concat(*(sliced(each, 0, gate * width, width) for gate in kind.gates), axis=0)
        for each in parameters[:paired]
    )
    biases = biases or [expand(scalar(0, x.dtype), shape=for_input.shape[:1])] * 2
    cell = Cell(moved(for_state, 0, 1), biases[1], kind.activations, width=width, late_reset=True)

    def projected(*operands: Node) -> list[Node]:
        h, c = kind.step(cell, *operands)
        return [matmul(h, moved(parameters[-1], 0, 1)), c]

    inputs = add(matmul(x, moved(for_input, 0, 1)), biases[0])
    if kind.step is not rnn_step and paired == len(parameters) and is_small(width):
        return run_small(cell, inputs, state, backward)
    advance = projected if paired < len(parameters) else partial(kind.step, cell)
    return run_steps(advance, inputs, state, None, backward)


@converts(*(f"{name}.input" for name in _KINDS))
def layers(call: AtenCall, x: Node, initial: Any, parameters: Sequence[Node], *settings: Any) -> list[Node]:
    _, depth, dropout, training, is_bidirectional, batch_first = settings
    if dropout and training and depth > 1:
        raise UnsupportedError("dropout between layers is not supported: call eval() on the module")
    sides, x = 1 + is_bidirectional, widen(moved(x, batch_first, 0))
    count, finals = len(parameters) // (depth * sides), []
    for layer in range(depth):
        outputs = []
        for place in range(layer * sides, (layer + 1) * sides):
            own = list(map(widen, parameters[place * count : (place + 1) * count]))
            state = [
                widen(row(each, place)) for each in ([initial] if isinstance(initial, Node) else initial)
            ]
            output, *final = _direction(_KINDS[call.name], x, own, state, backward=place % sides == 1)
            outputs.append(output)
            finals.append([reshaped(each, (1, *each.shape)) for each in final])
        x = concat(*outputs, axis=2)
    results = [moved(x, 0, batch_first), *(concat(*parts, axis=0) for parts in zip(*finals))]
    return [convert(each, call.dtype) for each in results]
