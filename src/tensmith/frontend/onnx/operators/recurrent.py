"""Recurrent layers. One product covers the inputs of all steps, so a step multiplies only its state."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from tensmith.base.dtypes import int64
from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.registry import NEWEST_OPSET, OPERATORS, converts
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import Node, require
from tensmith.ops import flow
from tensmith.ops.activation import clip
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import add, less, mul, sub, where
from tensmith.ops.indexing import checked
from tensmith.ops.movement import concat, expand, flip, moved, reshaped, row, same_shape, sliced
from tensmith.ops.precision import convert, widen
from tensmith.ops.products import matmul

Activation: TypeAlias = Callable[[Node], Node]
Product: TypeAlias = Callable[[int, Node, Node], Node]  # of a direction's values and its weights

# Each one's operator, and the defaults of the values that it takes from activation_alpha and activation_beta.
_ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "affine": ("", (1.0, 0.0)),
    "elu": ("Elu", (1.0,)),
    "hardsigmoid": ("HardSigmoid", (0.2, 0.5)),
    "leakyrelu": ("LeakyRelu", (0.01,)),
    "relu": ("Relu", ()),
    "scaledtanh": ("Tanh", (1.0, 1.0)),
    "sigmoid": ("Sigmoid", ()),
    "softplus": ("Softplus", ()),
    "softsign": ("Softsign", ()),
    "tanh": ("Tanh", ()),
    "thresholdedrelu": ("ThresholdedRelu", (1.0,)),
}


def _activate(name: str, settings: Sequence[float], x: Node) -> Node:
    if name == "affine":
        return add(mul(x, scalar(settings[0], x.dtype)), scalar(settings[1], x.dtype))
    if name == "scaledtanh":
        return mul(_activate("tanh", (), mul(x, scalar(settings[1], x.dtype))), scalar(settings[0], x.dtype))
    converter = OPERATORS[_ACTIVATIONS[name][0]].convert
    assert converter is not None
    result = converter(OnnxCall(NEWEST_OPSET, dict(zip(("alpha", "beta"), settings)), ("y",)), x)
    assert isinstance(result, Node)
    return result


def _activations(call: OnnxCall, defaults: Sequence[str], directions: int) -> Iterator[Activation]:
    names = [name.lower() for name in call.get("activations") or tuple(defaults) * directions]
    require(len(names) >= len(defaults) * directions, f"it needs {len(defaults) * directions} activations")
    given = iter(call.get("activation_alpha", ())), iter(call.get("activation_beta", ()))
    for name in names:
        require(name in _ACTIVATIONS, f"it has the unknown activation {name!r}")
        yield partial(_activate, name, list(map(next, given, _ACTIVATIONS[name][1])))


@dataclass(frozen=True)
class _Cell:
    """One direction's weights. The gates lie side by side along the last axis of each."""

    call: OnnxCall
    weights: Node  # for the state
    bias: Node  # that goes with them
    peepholes: Node | None
    activations: Sequence[Activation]
    multiply: Callable[[Node, Node], Node]

    def gates(self, x: Node, first: int, count: int = 1) -> Node:
        width = self.weights.shape[0]
        return sliced(x, x.rank - 1, first * width, count * width)

    def product(self, h: Node, first: int, count: int) -> Node:
        weights, bias = (self.gates(x, first, count) for x in (self.weights, self.bias))
        return add(self.multiply(h, weights), bias)

    def activate(self, which: int, x: Node) -> Node:
        if (limit := self.call.get("clip")) is not None:
            x = clip(x, scalar(-limit, x.dtype), scalar(limit, x.dtype))
        return self.activations[which](x)


def _rnn_step(cell: _Cell, x: Node, h: Node) -> list[Node]:
    return [cell.activate(0, add(cell.product(h, 0, 1), x))]


def _gru_step(cell: _Cell, x: Node, h: Node) -> list[Node]:
    late_reset = cell.call.get("linear_before_reset", 0) != 0
    product = cell.product(h, 0, 3 if late_reset else 2)
    update, reset = (cell.activate(0, add(cell.gates(product, k), cell.gates(x, k))) for k in range(2))
    recalled = mul(reset, cell.gates(product, 2)) if late_reset else cell.product(mul(reset, h), 2, 1)
    candidate = cell.activate(1, add(recalled, cell.gates(x, 2)))
    return [add(mul(sub(scalar(1, h.dtype), update), candidate), mul(update, h))]


def _lstm_step(cell: _Cell, x: Node, h: Node, c: Node) -> list[Node]:
    sums = add(cell.product(h, 0, 4), x)

    def gate(k: int, seen: Node) -> Node:
        own = cell.gates(sums, k)
        return cell.activate(0, add(own, mul(cell.gates(cell.peepholes, k), seen)) if cell.peepholes else own)

    admit = gate(0, c)
    keep = sub(scalar(1, h.dtype), admit) if cell.call.flag("input_forget") else gate(2, c)
    c = add(mul(keep, c), mul(admit, cell.activate(1, cell.gates(sums, 3))))
    return [mul(gate(1, c), cell.activations[2](c)), c]


def _run(
    advance: Callable[..., list[Node]],
    inputs: Node,
    initial: list[Node],
    lengths: Node | None,
    backward: bool,
) -> list[Node]:
    """Gives every step's output, and then the last state. A row that has ended keeps its state."""
    steps, zero = inputs.shape[0], scalar(0, inputs.dtype)

    def step(done: Size, state: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        time = steps - 1 - done if backward else done
        following = advance(row(inputs, time), *state)
        if lengths is None:
            return following, following[:1]
        live = less(scalar(time, int64), lengths)
        return [where(live, new, old) for new, old in zip(following, state)], [
            where(live, following[0], zero)
        ]

    last, (outputs,) = flow.repeat(steps, step, initial)
    if lengths is not None:  # as in ONNX Runtime, a row with no steps has no state
        last = [where(less(scalar(0, int64), lengths), x, zero) for x in last]
    return [flip(outputs, [0] if backward else []), *last]


def _plain(side: int, x: Node, weights: Node) -> Node:
    return matmul(x, weights)


def _layer(
    call: OnnxCall,
    step: Callable[..., list[Node]],
    gates: int,
    defaults: Sequence[str],
    operands: tuple[Node, Node, Node, Node | None, Node | None],
    initial: Sequence[Node | None],
    peepholes: Node | None = None,
    products: tuple[Product, Product] = (_plain, _plain),
) -> list[Node]:
    x, w, r, bias, lengths = operands
    require(x.rank == r.rank == 3, f"its X and R must have three axes, but are {x} and {r}")
    direction, batch_first = (
        call.choice("direction", "forward", "reverse", "bidirectional"),
        call.flag("layout"),
    )
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    activations = list(_activations(call, defaults, len(backwards)))
    dtype, x = x.dtype, widen(moved(x, batch_first, 0))
    (steps, batch, depth), width = x.shape, call.get("hidden_size", r.shape[2])
    if lengths is not None:
        lengths = reshaped(
            checked(same_shape(lengths, (batch,)), extent=steps + 1, from_end=False), (batch, 1)
        )

    def own(operand: Node | None, side: int, *shape: Size) -> Node:
        if operand is None:
            return expand(scalar(0, x.dtype), shape=shape)
        return row(widen(same_shape(operand, (len(backwards), *shape))), side)

    results = []
    for side, backward in enumerate(backwards):
        biases = reshaped(own(bias, side, 2 * gates * width), (2, gates * width))
        inputs = add(products[0](side, x, moved(own(w, side, gates * width, depth), 1, 0)), row(biases, 0))
        weights = moved(own(r, side, gates * width, width), 1, 0)
        looks = peepholes and own(peepholes, side, 3 * width)
        functions, multiply = activations[side * len(defaults) :], partial(products[1], side)
        cell = _Cell(call, weights, row(biases, 1), looks, functions, multiply)
        first = [own(each and moved(each, batch_first, 0), side, batch, width) for each in initial]
        results.append(_run(partial(step, cell), inputs, first, lengths, backward))
    joined = (concat(*(reshaped(y, (1, *y.shape)) for y in sides), axis=0) for sides in zip(*results))
    outputs = moved(next(joined), 0, 1)
    laid_out = moved(outputs, 2 * batch_first, 0), *(moved(y, batch_first, 0) for y in joined)
    return [convert(y, dtype) for y in laid_out]


def _with_one_state(name: str, step: Callable[..., list[Node]], gates: int, defaults: Sequence[str]) -> None:
    @converts(name)
    def convert_layer(
        call: OnnxCall,
        x: Node,
        w: Node,
        r: Node,
        bias: Node | None = None,
        lengths: Node | None = None,
        h: Node | None = None,
    ) -> list[Node]:
        return _layer(call, step, gates, defaults, (x, w, r, bias, lengths), [h])


_with_one_state("RNN", _rnn_step, 1, ("tanh",))
_with_one_state("GRU", _gru_step, 3, ("sigmoid", "tanh"))


@converts("LSTM")
def lstm(
    call: OnnxCall,
    x: Node,
    w: Node,
    r: Node,
    bias: Node | None = None,
    lengths: Node | None = None,
    h: Node | None = None,
    c: Node | None = None,
    peepholes: Node | None = None,
    *,
    products: tuple[Product, Product] = (_plain, _plain),
) -> list[Node]:
    """`products` multiply by W and by R."""
    operands = (x, w, r, bias, lengths)
    return _layer(call, _lstm_step, 4, ("sigmoid", "tanh", "tanh"), operands, [h, c], peepholes, products)
