"""RNN, GRU and LSTM."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

from tensmith.frontend.onnx.call import OnnxCall
from tensmith.frontend.onnx.registry import NEWEST_OPSET, OPERATORS, converts
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import Node, require
from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import add, mul
from tensmith.ops.indexing import checked
from tensmith.ops.movement import concat, expand, moved, reshaped, row, same_shape
from tensmith.ops.precision import convert, widen
from tensmith.ops.products import matmul
from tensmith.ops.recurrent import Activation, Cell, gru_step, lstm_step, rnn_step, run_steps
from tensmith.ops.small_recurrent import is_small, run_small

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

    late_reset, coupled = call.get("linear_before_reset", 0) != 0, call.flag("input_forget")
    named = tuple(name.lower() for name in call.get("activations") or ())
    is_plain = named in ((), tuple(defaults) * len(backwards)) and products[1] is _plain and not coupled
    is_plain &= all(option is None for option in (lengths, peepholes, call.get("clip")))
    results = []
    for side, backward in enumerate(backwards):
        biases = reshaped(own(bias, side, 2 * gates * width), (2, gates * width))
        inputs = add(products[0](side, x, moved(own(w, side, gates * width, depth), 1, 0)), row(biases, 0))
        weights = moved(own(r, side, gates * width, width), 1, 0)
        looks = peepholes and own(peepholes, side, 3 * width)
        functions, multiply = activations[side * len(defaults) :], partial(products[1], side)
        cell = Cell(
            weights, row(biases, 1), functions, looks, multiply, call.get("clip"), late_reset, coupled
        )
        first = [own(each and moved(each, batch_first, 0), side, batch, width) for each in initial]
        if step is not rnn_step and is_plain and is_small(width):
            results.append(run_small(cell, inputs, first, backward))
        else:
            results.append(run_steps(partial(step, cell), inputs, first, lengths, backward))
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


_with_one_state("RNN", rnn_step, 1, ("tanh",))
_with_one_state("GRU", gru_step, 3, ("sigmoid", "tanh"))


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
    return _layer(call, lstm_step, 4, ("sigmoid", "tanh", "tanh"), operands, [h, c], peepholes, products)
