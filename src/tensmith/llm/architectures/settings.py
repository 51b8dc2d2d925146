"""The one form that every architecture's `config.json` is read into."""

from dataclasses import dataclass, replace
from typing import Literal

from tensmith.llm.architectures.rope import Rope


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # by each token
    width: int  # of each one's MLP
    normalises: bool  # the shares of those chosen are scaled to add up to 1
    layers: tuple[int, ...]  # that have them in place of an MLP


@dataclass(frozen=True)
class Recurrence:
    """A short causal convolution, which is followed by the gated delta rule if there are keys."""

    layers: tuple[int, ...]  # that have it in place of attention
    taps: int
    heads: int  # of keys, or with no keys, channels
    sharing: int = 1  # heads of values for each of those
    key_width: int = 0
    value_width: int = 1

    @property
    def channels(self) -> int:
        """For each head."""
        return 2 * self.key_width + self.sharing * self.value_width


@dataclass(frozen=True)
class Settings:
    """All that decides a model's answers, besides its tensors. Its `repr` is part of the cache's key."""

    program: str  # a module of this package
    vocabulary: int
    context_length: int
    layers: int
    width: int
    mlp_width: int
    heads: int
    groups: int  # key-value heads
    head_width: int
    activation: str
    epsilon: float
    tied: bool
    scales: tuple[float, ...]  # of each layer's attention scores
    windows: tuple[int | None, ...]  # how many tokens each layer's queries see, their own included
    ropes: tuple[Rope | None, ...] = ()  # of each layer
    biased: tuple[str, ...] = ()  # the projections that have a bias
    fused: bool = False  # the query, key and value projections are stored as one, as are the gate and the up
    norms: Literal["before", "after", "both"] = "before"  # attention and the MLP
    norm_offset: float = 0  # is added to every norm's stored scale
    query_key_norms: Literal["each head", "all heads"] | None = None
    parallel: bool = False  # the MLP reads the layer's input, and not what attention made of it
    embedding_scale: float = 1
    residual_scale: float = 1  # of what attention and the MLP add
    logit_scale: float = 1
    score_cap: float | None = None  # x becomes cap * tanh(x / cap)
    logit_cap: float | None = None
    experts: Experts | None = None
    swiglu: tuple[float, float] | None = None  # the gate's steepness, and the limit of it and of its partner
    recurrence: Recurrence | None = None
    head_shapes: tuple[tuple[int, int], ...] = ()  # each layer's `groups` and `head_width`, if they differ
    key_sources: tuple[int, ...] = ()  # the layer whose keys and values each attends to, if not its own
    keys_as_values: tuple[int, ...] = ()  # the layers in which one projection gives both
    layer_input_width: int = 0  # of an embedding that each layer has for itself
    doubles_mlps: bool = False  # in the layers that have no keys of their own

    def at(self, layer: int) -> "Settings":
        """With the shape of that layer's heads."""
        if layer >= len(self.head_shapes):
            return self
        groups, head_width = self.head_shapes[layer]
        return replace(self, groups=groups, head_width=head_width)

    def key_source(self, layer: int) -> int:
        return self.key_sources[layer] if self.key_sources else layer

    def is_recurrent(self, layer: int) -> bool:
        return self.recurrence is not None and layer in self.recurrence.layers

    @property
    def longest_short(self) -> int | None:
        """The length past which every position of a sequence turns at other frequencies."""
        return next((rope.longest_short for rope in self.ropes if rope), None)
