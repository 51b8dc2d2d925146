"""An MLP that is a mixture of experts. Each worker has a part of every expert.

Each token becomes a row for each expert that it chose. Sorted by expert, the rows share its weights.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith import lang
from tensmith.lang.expressions import Expr
from tensmith.llm.architectures.decoder import Decoder
from tensmith.llm.matrices import Matrix
from tensmith.ops.experts import EXPERT_GRANULE
from tensmith.ops.ordering import top


def add_experts(model: Decoder, x: Expr, normed: Expr, scale: NDArray[np.float32] | None, layer: str) -> Expr:
    experts = model.settings.experts
    assert experts is not None
    width, part, tokens = model.settings.width, model.shard.expert_mlp, x.shape[0]
    # Mixtral's files have names of their own.
    is_mixtral = f"{layer}.block_sparse_moe.gate.weight" in model.tensors
    block = f"{layer}.block_sparse_moe" if is_mixtral else f"{layer}.mlp"
    gate, up, down = ("w1", "w3", "w2") if is_mixtral else ("gate_proj", "up_proj", "down_proj")

    def weights(name: str, *shape: int) -> list[NDArray[Any]]:
        return [
            model.tensors.read(f"{block}.experts.{n}.{name}.weight", *shape) for n in range(experts.count)
        ]

    router = Matrix(model.tensors.read(f"{block}.gate.weight", experts.count, width), None)
    shares = lang.softmax(router.times(normed), -1)
    choices = lang.apply(lambda each: top(each, experts.chosen, 1, largest=True)[1], shares)
    shares = lang.take_along_axis(shares, choices, 1)
    if experts.normalises:
        shares = shares / shares.sum(-1, keepdims=True)
    order = lang.argsort(choices.reshape(tokens * experts.chosen))
    chosen = choices.reshape(tokens * experts.chosen)[order]

    firsts = zip(weights(gate, experts.width, width), weights(up, experts.width, width))
    first = model.matrix(_stacked([each[part.start : part.stop] for pair in firsts for each in pair]), scale)
    both = first.by_expert(normed[order // experts.chosen], chosen, experts.count)
    units = both.shape[1] // 2
    hidden = model.activate(both[:, :units]) * both[:, units:]
    second = model.matrix(
        _stacked([each[:, part.start : part.stop] for each in weights(down, width, experts.width)])
    )
    results = second.by_expert(hidden, chosen, experts.count)[:, :width]
    own = results[lang.argsort(order)].reshape(tokens, experts.chosen, width)
    return x + model.over_workers((own * shares[..., None]).sum(1))


def _stacked(matrices: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """End to end, each padded with zeros to whole granules both ways."""
    rows, columns = matrices[0].shape
    dtypes, padded = (
        {each.dtype for each in matrices},
        (-(-n // EXPERT_GRANULE) * EXPERT_GRANULE for n in (rows, columns)),
    )
    stack = np.zeros((len(matrices), *padded), dtypes.pop() if len(dtypes) == 1 else np.float32)
    for place, matrix in zip(stack, matrices):
        place[:rows, :columns] = matrix
    stack.flags.writeable = False  # or a constant would copy it
    return stack.reshape(-1, stack.shape[2])
