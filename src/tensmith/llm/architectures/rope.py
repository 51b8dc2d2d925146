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

_ORIGINAL = "original_max_position_embeddings"
_LONGEST = 1 << 31


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians for each position, for each pair of a head's elements
    amplitude: float  # multiplies the sines and cosines
    longest_short: int | None = None  # LongRoPE's: all positions of a longer sequence take `long_frequencies`
    long_frequencies: tuple[float, ...] = ()


@dataclass(frozen=True)
class _Unscaled:
    base: float
    periods: Floats  # positions for each radian
    context_length: int


def read_rope(
    config: Config, head_width: int, stated_length: int, usual_base: float, usual_share: float | None
) -> tuple[Rope, int]:
    """Also gives the context length. `usual_share` of a head turns, or if that is None, all of it must."""
    section = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    parameters = config.section(section)
    if any(isinstance(value, dict) for value in parameters.values.values()):
        raise config.unsupported(section, "all layers must share their parameters")
    if config.get(_ORIGINAL) is not None:
        parameters = parameters.changed(**{_ORIGINAL: config.count(_ORIGINAL)})
    parameters.refuse("mrope_section")
    kind = "rope_type" if "rope_type" in parameters.values else "type"
    if config.get("model_type") == "phi3" and parameters.get(kind) in ("su", "yarn"):  # its earlier names
        parameters = parameters.changed(**{kind: "longrope"})
    scaling = parameters.choice(kind, "default", _SCALINGS)
    base = (parameters if "rope_theta" in parameters.values else config).number("rope_theta", usual_base, 1)
    is_whole = scaling is _proportional
    width = head_width if is_whole else _turned_width(config, parameters, head_width, usual_share)
    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    with np.errstate(all="ignore"):
        periods = (float(np.float32(base)) ** exponents.astype(np.float64)).astype(np.float32)
        frequencies, amplitude = scaling(parameters, _Unscaled(base, periods, stated_length))
    if not np.isfinite(frequencies).all():
        raise config.malformed(section, "such that the frequencies are finite")
    if scaling is _longrope:
        short, long = map(tuple, frequencies.tolist())
        return Rope(short, amplitude, parameters.count(_ORIGINAL, stated_length), long), stated_length
    # These factors multiply the length that the model was trained at, which some configs state unchanged.
    factor = parameters.number("factor", 1) if scaling in (_linear, _yarn) else 0
    scaled_length = int(min(factor * parameters.count(_ORIGINAL, stated_length), _LONGEST))
    return Rope(tuple(frequencies.tolist()), amplitude), max(stated_length, scaled_length)


def _turned_width(config: Config, parameters: Config, head_width: int, usual_share: float | None) -> int:
    key = "partial_rotary_factor"
    if usual_share is None:
        config.refuse(key, 1)
        parameters.refuse(key, 1)
        return head_width
    owner = parameters if key in parameters.values else config
    width = int(head_width * owner.number(key, usual_share))
    if width % 2 or not 0 < width <= head_width:
        raise owner.malformed(key, f"a share of the head's {head_width} elements that makes whole pairs")
    return width


def _default(parameters: Config, plain: _Unscaled) -> tuple[Floats, float]:
    return 1 / plain.periods, 1.0


def _linear(parameters: Config, plain: _Unscaled) -> tuple[Floats, float]:
    return 1 / plain.periods / parameters.number("factor"), 1.0


def _proportional(parameters: Config, plain: _Unscaled) -> tuple[Floats, float]:
    """Only the fastest pairs turn."""
    turned = int(parameters.number("partial_rotary_factor", 1) * len(plain.periods))
    return 1 / plain.periods * (np.arange(len(plain.periods)) < turned) / parameters.number("factor", 1), 1.0


def _llama3(parameters: Config, plain: _Unscaled) -> tuple[Floats, float]:
    """Slows the pairs that turned few times in the original context, and keeps those that turned often."""
    factor, few = parameters.number("factor"), parameters.number("low_freq_factor")
    many = parameters.number("high_freq_factor")
    original = parameters.count(_ORIGINAL, plain.context_length)
    frequencies = 1 / plain.periods
    turns = 1 / (1 / frequencies * (2 * math.pi)) * original
    kept = np.clip((turns - few) / (many - few), 0, 1) if many > few else (turns > few).astype(np.float32)
    return (1 - kept) * frequencies / factor + kept * frequencies, 1.0


def _yarn(parameters: Config, plain: _Unscaled) -> tuple[Floats, float]:
    """As `_llama3`, but the blend is linear in the pair's index, and attention is sharpened."""
    original = parameters.count(_ORIGINAL, plain.context_length)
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


def _longrope(parameters: Config, plain: _Unscaled) -> tuple[Floats, float]:
    """Each pair has a factor of its own for short sequences, and one for long. There is a row for each."""
    factors = [parameters.numbers(f"{kind}_factor", len(plain.periods)) for kind in ("short", "long")]
    original = parameters.count(_ORIGINAL, plain.context_length, least=2)
    factor = parameters.number("factor", plain.context_length / original)
    amplitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    return 1 / (np.array(factors, np.float32) * plain.periods), parameters.number(
        "attention_factor", amplitude
    )


_SCALINGS: dict[str, Callable[[Config, _Unscaled], tuple[Floats, float]]] = {
    "default": _default,
    "dynamic": _default,  # it changes nothing within max_position_embeddings, which is our context length
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}
