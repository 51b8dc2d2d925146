"""What the programs of all architectures are made of. It hides the cache, the workers and the weights' form.

A program takes a batch of ids, from any number of sequences, and gives logits for those that are wanted.
Activations are float32 `[tokens, width]`, and heads are `[1, heads, tokens, head width]`.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensmith import lang
from tensmith.base.errors import UnsupportedError
from tensmith.lang.expressions import Expr
from tensmith.llm.architectures.rope import Rope
from tensmith.llm.architectures.settings import Settings
from tensmith.llm.matrices import Matrix
from tensmith.llm.quantising import BLOCK, Quantiser
from tensmith.llm.sharding import shards
from tensmith.llm.steps import cache_names
from tensmith.llm.tensor_files import Tensors
from tensmith.ops.activation import tanh_gelu
from tensmith.ops.paged_attention import attend_to_pages, merge_states, write_pages
from tensmith.runtime.pages import PAGE, Tile

Finish: TypeAlias = Callable[[Expr], Expr]  # what happens to a layer's result before it joins the residual

# What old checkpoints saved, though it is no weight.
_BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attention.bias", ".masked_bias")

_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "gelu": lang.gelu,
    "gelu_tanh": lambda x: lang.apply(tanh_gelu, x),
    "relu": lang.relu,
    "silu": lang.silu,
}


@dataclass(frozen=True)
class Dense:
    """A whole layer as it is stored, whose weight is `[outputs, inputs]`."""

    weight: NDArray[Any]
    bias: NDArray[Any] | None = None

    def outputs(self, part: range, each: int = 1) -> Dense:
        kept = slice(part.start * each, part.stop * each)
        return Dense(self.weight[kept], None if self.bias is None else self.bias[kept])


class Decoder:
    """Builds one worker's function. With several workers, each holds the whole residual stream."""

    def __init__(
        self,
        settings: Settings,
        tensors: Tensors,
        quantiser: Quantiser | None,
        cache_dtype: str,
        rank: int,
        workers: int,
    ) -> None:
        self.settings, self.tensors, self._quantiser = settings, tensors, quantiser
        self._shards = shards(settings, workers, BLOCK)
        self.shard = self._shards[rank]
        shapes = {
            "ids": ("tokens",),
            "positions": ("tokens",),  # in their sequences
            "is_long": ("tokens",),  # as in `Chunk`
            "slots": ("tokens",),  # where their keys and values go
            "wanted": ("rows",),  # the tokens whose logits are
            # As `ops.paged_attention` takes them.
            "pages": ("listed",),
            "tiles": ("tiles", len(Tile)),
            "states": ("states", 0),
            "spans": ("edges",),
        }
        self._inputs = {name: lang.var(name, shape, "int64") for name, shape in shapes.items()}
        self._ids, self.positions = self._inputs["ids"], self._inputs["positions"]
        self._tokens, self._wanted = self._ids.shape[0], self._inputs["wanted"].shape[0]
        shape = ("capacity", len(self.shard.groups), 2, PAGE * settings.head_width)
        self._caches = [lang.var(name, shape, cache_dtype) for name in cache_names(settings.layers)]
        self._updated: list[Expr] = []
        self._rotations: dict[Rope, tuple[Expr, Expr]] = {}
        self.activate = _ACTIVATIONS[settings.activation]

    def function(self, logits: Expr) -> Expr:
        self._refuse_unread()
        return lang.function([*self._inputs.values(), *self._caches], (logits, *self._updated), name="decode")

    def vector(self, name: str, size: int | None = None) -> NDArray[np.float32]:
        return self.tensors.read(name, size or self.settings.width).astype(np.float32)

    def dense(self, name: str, outputs: int, inputs: int) -> Dense:
        bias = self.vector(f"{name}.bias", outputs) if name.endswith(self.settings.biased) else None
        return Dense(self.tensors.read(f"{name}.weight", outputs, inputs), bias)

    def projections(self, parent: str, outputs: Mapping[str, int], fused: str) -> list[Dense]:
        """Layers that read the same input, and that some architectures store end to end as `fused`."""
        if not self.settings.fused:
            return [
                self.dense(f"{parent}.{name}", count, self.settings.width) for name, count in outputs.items()
            ]
        whole = self.dense(f"{parent}.{fused}", sum(outputs.values()), self.settings.width)
        ends = itertools.accumulate(outputs.values(), initial=0)
        return [whole.outputs(range(*pair)) for pair in itertools.pairwise(ends)]

    def matrix(self, stored: NDArray[Any], scale: NDArray[np.float32] | None = None) -> Matrix:
        """`scale` is that of the norm before it, and may lack columns of padding."""
        gain = None if scale is None else np.pad(scale, (0, stored.shape[1] - len(scale)))
        return Matrix(stored, self._quantiser, gain)

    def layer_norm(self, x: Expr, name: str) -> tuple[Expr, NDArray[np.float32]]:
        """Also gives the norm's scale."""
        scale, bias = self.vector(f"{name}.weight"), self.vector(f"{name}.bias")
        return lang.layer_norm(x, scale, bias, epsilon=self.settings.epsilon), scale

    def vocabulary(
        self, embedding: str, final_scale: NDArray[np.float32], head: str = "lm_head.weight"
    ) -> tuple[Matrix, Matrix]:
        """This worker's rows of the embedding and of the head, which are one matrix if they are tied."""
        shape, part = (self.settings.vocabulary, self.settings.width), self.shard.vocabulary
        names = [embedding, head]
        if self.settings.tied:  # either can stand for both. If both are there and differ, both are used
            names = [name for name in names if name in self.tensors] or [embedding]
        first = self.tensors.read(embedding, *shape, stored=names[0])
        last = self.tensors.read(head, *shape, stored=names[-1])
        output = Matrix(last[part.start : part.stop], self._quantiser, final_scale)
        if self.settings.tied and (np.may_share_memory(first, last) or np.array_equal(first, last)):
            return output, output
        return Matrix(first[part.start : part.stop], self._quantiser), output

    def embed(self, embedding: Matrix) -> Expr:
        if self.shard.workers == 1:
            return _scaled(embedding.rows(self._ids), self.settings.embedding_scale)
        own = self._ids - self.shard.vocabulary.start
        nearest = lang.clip(own, 0, len(self.shard.vocabulary) - 1)
        rows = _scaled(embedding.rows(nearest), self.settings.embedding_scale)
        return lang.allreduce(lang.where((own == nearest)[:, None], rows, 0))

    def heads(self, x: Expr, q: Dense, k: Dense, v: Dense, scale: NDArray[np.float32] | None) -> list[Expr]:
        """This worker's queries, keys and values. `scale` is that of `x`'s norm."""
        shard, width = self.shard, self.settings.head_width

        def project(*parts: Dense) -> list[Expr]:
            biases = [part.bias for part in parts if part.bias is not None]
            joined = Dense(_joined([part.weight for part in parts]), _joined(biases) if biases else None)
            heads = self._apply(joined, x, scale).reshape(1, self._tokens, -1, width).transpose(0, 2, 1, 3)
            ends = itertools.accumulate((len(part.weight) // width for part in parts), initial=0)
            return [heads[:, first:end] for first, end in itertools.pairwise(ends)]

        q, k, v = (
            q.outputs(shard.heads, width),
            k.outputs(shard.groups, width),
            v.outputs(shard.groups, width),
        )
        # The values' columns differ most in size. At 4 bits, equalising them apart is worth another kernel.
        apart = self._quantiser is not None and self._quantiser.bits == 4
        return [*project(q, k), *project(v)] if apart else project(q, k, v)

    def norm_over_heads(self, x: Expr, scale: NDArray[np.float32]) -> Expr:
        """An RMS norm of each token's queries or keys, those on other workers included."""
        scales, shard = scale.reshape(-1, 1, self.settings.head_width), self.shard
        sharing = self.settings.heads // len(scales)
        own = shard.heads if sharing == 1 else shard.groups
        counted = np.array([each * sharing in shard.heads for each in own], np.float32)  # by one worker each
        squares = self.over_workers((lang.square(x).sum(-1) * counted[:, None]).sum(1))
        inverse = 1 / lang.sqrt(squares / scale.size + self.settings.epsilon)
        return x * inverse[..., None] * scales[own.start : own.stop]

    def rotate(self, x: Expr, layer: int) -> Expr:
        if (rope := self.settings.ropes[layer]) is None:
            return x
        if rope not in self._rotations:
            frequencies = lang.const(np.array(rope.frequencies, np.float32))
            if rope.longest_short is not None:
                is_long = self._inputs["is_long"][:, None] > 0
                frequencies = lang.where(is_long, np.array(rope.long_frequencies, np.float32), frequencies)
            angles = self.positions.astype("float32")[None, :, None] * frequencies
            self._rotations[rope] = lang.cos(angles) * rope.amplitude, lang.sin(angles) * rope.amplitude
        return lang.rotary_embedding(x, *self._rotations[rope])

    def still_wanted(self, x: Expr) -> Expr:
        """After the last layer's attention, only the tokens whose logits are wanted stay."""
        return x if len(self._updated) < self.settings.layers else x[self._inputs["wanted"]]

    def attend(self, x: Expr, q: Expr, k: Expr, v: Expr, output: Dense, finish: Finish | None = None) -> Expr:
        """Add the next layer's attention to what is `still_wanted` of `x`."""
        layer, width, heads = len(self._updated), self.settings.head_width, self.shard.heads
        new = lang.concatenate([k, v]).astype(self._caches[layer].dtype)
        self._updated.append(lang.apply(write_pages, self._caches[layer], new, self._inputs["slots"]))
        # Where a worker has only some of a group's query heads, idle ones make its groups equal.
        sharers = self.shard.sharers
        before, after = max(sharers) - sharers[0], max(sharers) - sharers[-1]
        if before or after:
            q = lang.pad(q, ((0, 0), (before, after), (0, 0), (0, 0)))
        settings, where = self.settings, [self._inputs[name] for name in ("pages", "tiles", "states")]
        form = {"scale": settings.scales[layer], "window": settings.windows[layer], "cap": settings.score_cap}
        states = lang.apply(attend_to_pages, q[0], self._updated[-1], *where, **form)
        y = lang.apply(merge_states, states, self._inputs["spans"], self._ids, width=width)
        x, y = self.still_wanted(x), self.still_wanted(y)
        inputs = range(heads.start * width, heads.stop * width)
        return self._add(x, y[:, before * width : before * width + len(inputs)], output, inputs, finish)

    def expand(self, x: Expr, layer: Dense, scale: NDArray[np.float32] | None) -> Expr:
        """This worker's units of an MLP's first layer. `scale` is that of `x`'s norm."""
        # Equalising gains little here, and would keep the gate from sharing the rounding of `x`.
        return self._apply(layer.outputs(self.shard.mlp), x, scale, equalised=False)

    def contract(self, x: Expr, hidden: Expr, layer: Dense, finish: Finish | None = None) -> Expr:
        """Add an MLP's second layer to `x`."""
        return self._add(x, hidden, layer, self.shard.mlp, finish)

    def logits(self, x: Expr, head: Matrix) -> Expr:
        own = _scaled(head.times(x), self.settings.logit_scale)
        if cap := self.settings.logit_cap:
            own = lang.tanh(own / cap) * cap
        if self.shard.workers == 1:
            return own
        parts = [shard.vocabulary for shard in self._shards]
        if missing := max(map(len, parts)) - own.shape[1]:
            own = lang.pad(own, ((0, 0), (0, missing)))
        gathered = lang.allgather(own, len(parts))
        whole: Expr = lang.zeros((self._wanted, self.settings.vocabulary))
        for rank, part in enumerate(parts):  # plain copies, where a concatenation would test each element
            whole = lang.overwrite(whole, gathered[rank, :, : len(part)], part.start, axis=1)
        return whole

    def _apply(
        self, layer: Dense, x: Expr, scale: NDArray[np.float32] | None = None, equalised: bool = True
    ) -> Expr:
        y = Matrix(layer.weight, self._quantiser, scale, equalised).times(x)
        return y if layer.bias is None else y + layer.bias.astype(np.float32)

    def _add(self, x: Expr, y: Expr, layer: Dense, inputs: range, finish: Finish | None) -> Expr:
        """The first worker adds the bias, and `x` too if it can, so that nothing follows the allreduce."""
        weight, first = layer.weight[:, inputs.start : inputs.stop], self.shard.rank == 0
        part = self._apply(Dense(weight, layer.bias if first else None), y)
        if finish:
            return x + finish(self.over_workers(part))
        return self.over_workers(part + x if first else part)

    def over_workers(self, part: Expr) -> Expr:
        return part if self.shard.workers == 1 else lang.allreduce(part)

    def _refuse_unread(self) -> None:
        """A tensor in a layer that runs, such as a bias or a scale, is surely meant to change its answer."""
        for short, name in self.tensors.unread().items():
            layer = re.match(r"\w+\.(\d{1,9})\.", short)
            runs = int(layer[1]) < self.settings.layers if layer else short.startswith("lm_head.")
            if runs and not name.endswith(_BUFFERS):
                raise UnsupportedError(
                    f"the checkpoint has a tensor {name!r}, for which config.json has no use"
                )


def _scaled(x: Expr, factor: float) -> Expr:
    return x if factor == 1 else x * factor


def _joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    dtypes = {part.dtype for part in parts}
    joined = np.concatenate(parts if len(dtypes) == 1 else [part.astype(np.float32) for part in parts])
    joined.flags.writeable = False  # or a constant would copy it
    return joined
