"""The frequencies of rotary position embeddings, under each kind of scaling.

A position multiplies their rounding errors, so they are computed in float32, as models were trained.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensmith.llm.config import Config

Floats: TypeAlias = NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians for each position, for each pair of a head's elements
    amplitude: float  # multiplies the sines and cosines


@dataclass(frozen=True)
class _Unscaled:
    base: float
    periods: Floats  # positions for each radian
    context_length: int


def read_rope(config: Config, head_width: int, context_length: int) -> Rope:
    section = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    given = config.get(section, {})
    if not isinstance(given, dict):
        raise config.malformed(section, "an object")
    if any(isinstance(value, dict) for value in given.values()):
        raise config.unsupported(section, "all layers must share their parameters")
    if config.get(original := "original_max_position_embeddings") is not None:
        given = given | {original: config.count(original)}
    parameters = Config(given, f"{section}.")
    config.refuse("partial_rotary_factor", 1)
    parameters.refuse("partial_rotary_factor", 1)
    parameters.refuse("mrope_section")
    scaling = parameters.choice("rope_type" if "rope_type" in given else "type", "default", _SCALINGS)
    base = (parameters if "rope_theta" in given else config).number("rope_theta", 10000, above=1)
    exponents = np.arange(0, head_width, 2, dtype=np.float32) / head_width
    with np.errstate(all="ignore"):
        periods = (float(np.float32(base)) ** exponents.astype(np.float64)).astype(np.float32)
        frequencies, amplitude = scaling(parameters, _Unscaled(base, periods, context_length))
    if not np.isfinite(frequencies).all():
        raise config.malformed(section, "such that the frequencies are finite")
    return Rope(tuple(frequencies.tolist()), amplitude)


def _default(parameters: Config, plain: _Unscaled) -> tuple[Floats, float]:
    return 1 / plain.periods, 1.0


def _linear(parameters: Config, plain: _Unscaled) -> tuple[Floats, float]:
    return 1 / plain.periods / parameters.number("factor"), 1.0


def _llama3(parameters: Config, plain: _Unscaled) -> tuple[Floats, float]:
    """Slows the pairs that turned few times in the original context, and keeps those that turned often."""
    factor, few = parameters.number("factor"), parameters.number("low_freq_factor")
    many = parameters.number("high_freq_factor")
    original = parameters.count("original_max_position_embeddings", plain.context_length)
    frequencies = 1 / plain.periods
    turns = 1 / (1 / frequencies * (2 * math.pi)) * original
    kept = np.clip((turns - few) / (many - few), 0, 1) if many > few else (turns > few).astype(np.float32)
    return (1 - kept) * frequencies / factor + kept * frequencies, 1.0


def _yarn(parameters: Config, plain: _Unscaled) -> tuple[Floats, float]:
    """As `_llama3`, but the blend is linear in the pair's index, and attention is sharpened."""
    original = parameters.count("original_max_position_embeddings", plain.context_length)
    factor, pairs = parameters.number("factor", plain.context_length / original), len(plain.periods)

    def pair_that_turns(key: str, default: float) -> float:
        turns = parameters.number(key) if parameters.get(key) else default
        return pairs * math.log(original / (turns * 2 * math.pi)) / math.log(plain.base)

    def gain(key: str | None = None) -> float:
        return 1 + 0.1 * (parameters.number(key) if key else 1) * math.log(max(factor, 1))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if parameters.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001), 0, 1)
    frequencies = 1 / (factor * plain.periods) * (1 - kept) + 1 / plain.periods * kept
    both = parameters.get("mscale") and parameters.get("mscale_all_dim")
    amplitude = gain("mscale") / gain("mscale_all_dim") if both else gain()
    return frequencies, parameters.number("attention_factor", amplitude)


_SCALINGS: dict[str, Callable[[Config, _Unscaled], tuple[Floats, float]]] = {
    "default": _default,
    "dynamic": _default,  # it changes nothing within max_position_embeddings, which is our context length
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
