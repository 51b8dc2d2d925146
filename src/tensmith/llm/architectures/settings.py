"""The one form that every architecture's `config.json` is read into."""

from dataclasses import dataclass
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

    @property
    def longest_short(self) -> int | None:
        """The length past which every position of a sequence turns at other frequencies."""
        return next((rope.longest_short for rope in self.ropes if rope), None)
