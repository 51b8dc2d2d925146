"""An MLP that is a mixture of experts. Each worker has a part of every expert.

Each token becomes a row for each expert that it chose. Sorted by expert, the rows share its weights.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensmith import lang
from tensmith.lang.expressions import Expr
from tensmith.llm.architectures.decoder import Decoder, Dense
from tensmith.llm.architectures.settings import Experts
from tensmith.llm.coded import Stored, joined, padded
from tensmith.llm.matrices import Matrix
from tensmith.ops.experts import EXPERT_GRANULE
from tensmith.ops.ordering import top


class Routes(NamedTuple):
    choices: Expr  # `[tokens, chosen]`
    shares: Expr


class Stacks(NamedTuple):
    """Each has all the experts' outputs end to end."""

    gate: Dense
    up: Dense
    down: Dense


def sizes(model: Decoder) -> Experts:
    assert model.settings.experts is not None
    return model.settings.experts


def route(model: Decoder, x: Expr, router: str, biased: bool = False) -> Routes:
    experts = sizes(model)
    weight = model.tensors.read(f"{router}.weight", experts.count, model.settings.width)
    logits = Matrix(weight, None).times(x)
    shares = lang.softmax(logits + model.vector(f"{router}.bias", experts.count) if biased else logits, -1)
    choices = lang.apply(lambda each: top(each, experts.chosen, 1, largest=True)[1], shares)
    shares = lang.take_along_axis(shares, choices, 1)
    return Routes(choices, shares / shares.sum(-1, keepdims=True) if experts.normalises else shares)


def read_stacks(model: Decoder, parent: str) -> Stacks:
    """Files have a tensor for each expert, or stacks of them, in which the gate and the up may be one."""
    count, units, width, tensors = sizes(model).count, sizes(model).width, model.settings.width, model.tensors

    def stack(name: str, old_name: str, *shape: int) -> Stored:
        if f"{parent}.{name}" in tensors:
            return model.stack(f"{parent}.{name}", count, *shape)
        name = old_name if f"{parent}.0.{old_name}.weight" in tensors else name
        return joined([tensors.read(f"{parent}.{n}.{name}.weight", *shape) for n in range(count)])

    if f"{parent}.gate_up_proj" in tensors:
        both = model.stack(f"{parent}.gate_up_proj", count, 2 * units, width)
        gate, up = (
            both[rows.ravel()] for rows in np.arange(len(both)).reshape(count, 2, units).swapaxes(0, 1)
        )
    else:
        gate, up = stack("gate_proj", "w1", units, width), stack("up_proj", "w3", units, width)
    return Stacks(Dense(gate), Dense(up), Dense(stack("down_proj", "w2", width, units)))


def mixture(
    model: Decoder,
    x: Expr,
    scale: NDArray[np.float32] | None,
    routes: Routes,
    stacks: Stacks,
    gated: Callable[[Expr, Expr], Expr] | None = None,
) -> Expr:
    """This worker's part of the sum. `scale` is that of `x`'s norm, and `gated` joins the gate and the up."""
    experts, width, part = sizes(model), model.settings.width, model.shard.expert_mlp
    pairs = routes.choices.reshape(x.shape[0] * experts.chosen)
    order = lang.argsort(pairs)
    chosen, rows = pairs[order], x[order // experts.chosen]

    def product(x: Expr, layer: Dense, outputs: range, scale: NDArray[np.float32] | None) -> Expr:
        each, weight = len(layer.weight) // experts.count, layer.weight
        if len(outputs) < each or each % EXPERT_GRANULE or weight.shape[1] % EXPERT_GRANULE:
            starts = range(outputs.start, len(weight), each)
            weight = joined([padded(weight[at : at + len(outputs)], EXPERT_GRANULE) for at in starts])
        y = model.matrix(weight, scale).by_expert(x, chosen, experts.count)[:, : len(outputs)]
        if layer.bias is None:
            return y
        return y + lang.const(layer.bias.reshape(-1, each)[:, outputs.start : outputs.stop])[chosen]

    gate, up = (product(rows, each, part, scale) for each in stacks[:2])
    hidden = gated(gate, up) if gated else model.activate(gate) * up
    results = product(hidden, model.inputs_of(stacks.down, part), range(width), None)
    own = results[lang.argsort(order)].reshape(x.shape[0], experts.chosen, width)
    return (own * routes.shares[..., None]).sum(1)
