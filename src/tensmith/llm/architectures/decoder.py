"""What the programs of all architectures are made of. It hides the cache, the workers and the weights' form.

A program takes a batch of ids, from any number of sequences, and gives logits for those that are wanted.
Activations are float32 `[tokens, width]`, and heads are `[1, heads, tokens, head width]`.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensmith import lang
from tensmith.base.errors import UnsupportedError
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.types import TensorType
from tensmith.lang.expressions import Expr
from tensmith.llm.architectures.batch import Batch
from tensmith.llm.architectures.rope import Rope
from tensmith.llm.architectures.settings import Settings
from tensmith.llm.coded import Coded, Repacker, Stored, form_of, joined
from tensmith.llm.matrices import Matrix
from tensmith.llm.quantising import Quantiser
from tensmith.llm.sharding import shards
from tensmith.llm.stores import cache_arrays
from tensmith.llm.tensor_files import TensorSource
from tensmith.ops.activation import tanh_gelu

Scale: TypeAlias = NDArray[np.float32] | None  # of the norm before a product, which guides its quantising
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
    """A whole layer as it is stored. It is indexed by its outputs."""

    weight: Stored
    bias: NDArray[Any] | None = None

    def __getitem__(self, outputs: slice | NDArray[Any]) -> Dense:
        return Dense(self.weight[outputs], None if self.bias is None else self.bias[outputs])

    def outputs(self, part: range, each: int = 1) -> Dense:
        return self[part.start * each : part.stop * each]


class Own(NamedTuple):
    """This worker's columns of what attention or an MLP's first layer gave."""

    values: Expr
    columns: range


class Decoder:
    """Builds one worker's function. With several workers, each holds the whole residual stream.

    `layer` counts the layers that have `mixed` their tokens. `settings` and `shard` have its heads.
    """

    def __init__(
        self,
        settings: Settings,
        tensors: TensorSource,
        quantiser: Quantiser | None,
        repack: Repacker,
        cache_dtype: str,
        rank: int,
        workers: int,
    ) -> None:
        self.tensors, self._quantiser, self.repack = tensors, quantiser, repack
        self.layer, self.settings = 0, settings.at(0)
        self.shard = shards(self.settings, workers)[rank]
        self.batch = Batch(settings, cache_arrays(settings, cache_dtype, rank, workers))
        self.activate = _ACTIVATIONS[settings.activation]
        self._rotations: dict[Rope, tuple[Expr, Expr]] = {}
        self._passed_over: tuple[str, ...] = ()

    def function(self, logits: Expr) -> Expr:
        self._refuse_unread()
        return self.batch.function(logits)

    def pass_over(self, *prefixes: str) -> None:
        """Of tensors that a checkpoint may have, though they are not used."""
        self._passed_over += prefixes

    def vector(self, name: str, size: int | None = None) -> NDArray[np.float32]:
        return self.tensors.read(name, size or self.settings.width).astype(np.float32)

    def stack(self, name: str, *shape: int) -> Stored:
        """As a matrix of its last axis."""
        whole = self.tensors.read(name, *shape)
        return whole if isinstance(whole, Coded) else whole.reshape(-1, shape[-1])

    def dense(self, name: str, outputs: int, inputs: int) -> Dense:
        bias = self.vector(f"{name}.bias", outputs) if name.endswith(self.settings.biased) else None
        return Dense(self.tensors.read(f"{name}.weight", outputs, inputs), bias)

    def projections(self, parent: str, outputs: Mapping[str, int], fused: str = "") -> list[Dense]:
        """Layers that read the same input, and that some architectures store end to end as `fused`."""
        if not self.settings.fused:
            return [
                self.dense(f"{parent}.{name}", count, self.settings.width) for name, count in outputs.items()
            ]
        whole = self.dense(f"{parent}.{fused}", sum(outputs.values()), self.settings.width)
        ends = itertools.accumulate(outputs.values(), initial=0)
        return [whole.outputs(range(*pair)) for pair in itertools.pairwise(ends)]

    def qkv(self, parent: str) -> list[Dense]:
        queries, keys = (self.settings.head_width * n for n in (self.settings.heads, self.settings.groups))
        return self.projections(parent, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, "qkv_proj")

    def matrix(self, stored: Stored, scale: Scale = None) -> Matrix:
        """`scale` may lack columns of padding."""
        gain = None if scale is None else np.pad(scale, (0, stored.shape[1] - len(scale)))
        return Matrix(stored, self._quantiser, gain)

    def scale(self, norm: str, size: int | None = None) -> NDArray[np.float32]:
        return self.vector(f"{norm}.weight", size) + np.float32(self.settings.norm_offset)

    def normed(self, x: Expr, name: str | None) -> tuple[Expr, NDArray[np.float32]]:
        """An RMS norm, and its scale, which is 1 if it has no name."""
        scale = np.ones(x.shape[-1], np.float32) if name is None else self.scale(name, x.shape[-1])
        return lang.rms_norm(x, scale, epsilon=self.settings.epsilon), scale

    def norm(self, x: Expr, name: str | None) -> Expr:
        return self.normed(x, name)[0]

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
        if self.settings.tied and _are_equal(first, last):
            return output, output
        return Matrix(first[part.start : part.stop], self._quantiser), output

    def embed(self, embedding: Matrix, factor: float | None = None) -> Expr:
        factor = factor or self.settings.embedding_scale
        if self.shard.workers == 1:
            return _scaled(embedding.rows(self.batch.ids), factor)
        own = self.batch.ids - self.shard.vocabulary.start
        nearest = lang.clip(own, 0, len(self.shard.vocabulary) - 1)
        return lang.allreduce(
            lang.where((own == nearest)[:, None], _scaled(embedding.rows(nearest), factor), 0)
        )

    def apply(self, layer: Dense, x: Expr, scale: Scale = None, equalised: bool = True) -> Expr:
        y = Matrix(layer.weight, self._quantiser, scale, equalised).times(x)
        return y if layer.bias is None else y + layer.bias.astype(np.float32)

    def project(self, x: Expr, scale: Scale, *layers: Dense, head_width: int | None = None) -> list[Expr]:
        """Each layer's result, from as few products as their forms allow. With a `head_width`, as heads."""
        results = []
        for _, alike in itertools.groupby(layers, lambda layer: form_of(layer.weight)):
            parts = list(alike)
            biases = [part.bias.astype(np.float32) for part in parts if part.bias is not None]
            whole = Dense(joined([part.weight for part in parts]), np.concatenate(biases) if biases else None)
            y = self.apply(whole, x, scale)
            if head_width:
                y = y.reshape(1, x.shape[0], -1, head_width).transpose(0, 2, 1, 3)
            ends = itertools.accumulate((len(part.weight) // (head_width or 1) for part in parts), initial=0)
            results += [y[:, first:end] for first, end in itertools.pairwise(ends)]
        return results

    def heads(self, x: Expr, scale: Scale, q: Dense, *others: Dense) -> list[Expr]:
        """This worker's queries, and any keys and values."""
        shard, width = self.shard, self.settings.head_width
        parts = [q.outputs(shard.heads, width), *(each.outputs(shard.groups, width) for each in others)]
        # The values' columns differ most in size. At 4 bits, equalising them apart is worth another kernel.
        apart = self._quantiser is not None and self._quantiser.bits == 4
        groups = (parts[:2], parts[2:]) if apart else (parts,)
        return [y for group in groups for y in self.project(x, scale, *group, head_width=width)]

    def norm_over_heads(self, x: Expr, scale: NDArray[np.float32]) -> Expr:
        """An RMS norm of each token's queries or keys, those on other workers included."""
        scales, shard = scale.reshape(-1, 1, self.settings.head_width), self.shard
        sharing = self.settings.heads // len(scales)
        own = shard.heads if sharing == 1 else shard.groups
        counted = np.array([each * sharing in shard.heads for each in own], np.float32)  # by one worker each
        squares = self.over_workers((lang.square(x).sum(-1) * counted[:, None]).sum(1))
        inverse = 1 / lang.sqrt(squares / scale.size + self.settings.epsilon)
        return x * inverse[..., None] * scales[own.start : own.stop]

    def rotate(self, x: Expr) -> Expr:
        if (rope := self.settings.ropes[self.layer]) is None:
            return x
        if rope not in self._rotations:
            frequencies = lang.const(np.array(rope.frequencies, np.float32))
            if rope.longest_short is not None:
                is_long = self.batch.is_long[:, None] > 0
                frequencies = lang.where(is_long, np.array(rope.long_frequencies, np.float32), frequencies)
            angles = self.batch.positions.astype("float32")[None, :, None] * frequencies
            self._rotations[rope] = lang.cos(angles) * rope.amplitude, lang.sin(angles) * rope.amplitude
        return lang.rotary_embedding(x, *self._rotations[rope])

    def keep(self, k: Expr, v: Expr) -> None:
        self.batch.keep(self.layer, k, v)

    def attend(self, q: Expr, sinks: NDArray[np.float32] | None = None) -> Own:
        """A head's sink is the logit of a key whose value is zero."""
        width, heads, sharers = self.settings.head_width, self.shard.heads, self.shard.sharers
        # Where a worker has only some of a group's query heads, idle ones make its groups equal.
        idle = before, _ = max(sharers) - sharers[0], max(sharers) - sharers[-1]
        if any(idle):
            q = lang.pad(q, ((0, 0), idle, (0, 0), (0, 0)))
        own_sinks = None if sinks is None else np.pad(sinks[heads.start : heads.stop], idle)
        y = self.batch.attend(self.layer, q[0], own_sinks)[:, before * width : (before + len(heads)) * width]
        return self.mixed(Own(y, range(heads.start * width, heads.stop * width)))

    def mixed(self, result: Own) -> Own:
        """Ends the part of a layer in which tokens see each other."""
        self.layer += 1
        self.settings = self.settings.at(self.layer)
        self.shard = shards(self.settings, self.shard.workers)[self.shard.rank]
        return Own(self.still_wanted(result.values), result.columns)

    def still_wanted(self, x: Expr) -> Expr:
        """After the last layer has `mixed` the tokens, only those whose logits are wanted stay."""
        is_cut = self.layer == self.settings.layers and _rows(x) != _rows(self.batch.wanted)
        return x[self.batch.wanted] if is_cut else x

    def expand(self, x: Expr, scale: Scale, layer: Dense) -> Own:
        """An MLP's first layer."""
        times, part = len(layer.weight) // self.settings.mlp_width, self.shard.mlp
        units = range(part.start * times, part.stop * times)
        # Equalising gains little here, and would keep the gate from sharing the rounding of `x`.
        return Own(self.apply(layer.outputs(units), x, scale, equalised=False), units)

    def gated_mlp(
        self,
        x: Expr,
        scale: Scale,
        parent: str,
        units: int | None = None,
        names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> tuple[Own, Dense]:
        """Its hidden units, and its last layer."""
        units = units or self.settings.mlp_width
        firsts = self.projections(parent, dict.fromkeys(names[:2], units), "gate_up_proj")
        (gate, own), (up, _) = (self.expand(x, scale, each) for each in firsts)
        return Own(self.activate(gate) * up, own), self.dense(
            f"{parent}.{names[2]}", self.settings.width, units
        )

    def inputs_of(self, layer: Dense, columns: range) -> Dense:
        """This worker's term of a layer. The first worker has the bias."""
        return Dense(layer.weight[:, columns.start : columns.stop], None if self.shard.rank else layer.bias)

    def add(self, x: Expr, y: Own, layer: Dense, finish: Finish | None = None) -> Expr:
        """`x + finish(layer(y))`. The first worker adds `x` if it can, so nothing follows the allreduce."""
        x, part = self.still_wanted(x), self.apply(self.inputs_of(layer, y.columns), y.values)
        if finish:
            return x + finish(self.over_workers(part))
        return self.over_workers(part if self.shard.rank else part + x)

    def logits(self, x: Expr, head: Matrix) -> Expr:
        own = _scaled(head.times(x), self.settings.logit_scale)
        if cap := self.settings.logit_cap:
            own = lang.tanh(own / cap) * cap
        if self.shard.workers == 1:
            return own
        parts = [shard.vocabulary for shard in shards(self.settings, self.shard.workers)]
        if missing := max(map(len, parts)) - own.shape[1]:
            own = lang.pad(own, ((0, 0), (0, missing)))
        gathered = lang.allgather(own, len(parts))
        whole: Expr = lang.zeros((x.shape[0], self.settings.vocabulary))
        for rank, part in enumerate(parts):  # plain copies, where a concatenation would test each element
            whole = lang.overwrite(whole, gathered[rank, :, : len(part)], part.start, axis=1)
        return whole

    def over_workers(self, part: Expr) -> Expr:
        return part if self.shard.workers == 1 else lang.allreduce(part)

    def _refuse_unread(self) -> None:
        """A tensor in a layer that runs, such as a bias or a scale, is surely meant to change its answer."""
        for short, name in self.tensors.unread().items():
            layer = re.match(r"\w+\.(\d{1,9})\.", short)
            runs = int(layer[1]) < self.settings.layers if layer else short.startswith("lm_head.")
            if runs and not name.endswith(_BUFFERS) and not short.startswith(self._passed_over):
                raise UnsupportedError(
                    f"the checkpoint has a tensor {name!r}, for which its settings have no use"
                )


def _rows(x: Expr) -> Size:
    assert isinstance(x.type, TensorType)
    return x.type.shape[0]


def _scaled(x: Expr, factor: float) -> Expr:
    return x if factor == 1 else x * factor


def _are_equal(a: Stored, b: Stored) -> bool:
    if isinstance(a, Coded) or isinstance(b, Coded):
        return a is b
    return bool(np.may_share_memory(a, b) or np.array_equal(a, b))
