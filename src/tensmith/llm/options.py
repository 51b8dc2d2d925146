"""Checks the options of one generation."""

import secrets
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, TypedDict

from tensmith.base.errors import InputError
from tensmith.base.numbers import checked_count
from tensmith.llm.sampling import Sampler

DEFAULT_MAX_TOKENS = 512
_LARGEST = sys.float_info.max
_MOST_PENALTY = 1e6  # and its reciprocal the least, so that no logit overflows


class Options(TypedDict, total=False):
    """The keywords of `generate`, `chat` and `generate_ids`. None is the default, except as noted."""

    max_tokens: int | None  # None goes on until the context is full
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    stop: str | Iterable[str] | None
    stop_ids: int | Iterable[int] | None
    stop_at_eos: bool
    logprobs: int | None
    schema: Mapping[str, Any] | None


@dataclass(frozen=True)
class CheckedOptions:
    max_tokens: int | None
    sampler: Sampler
    stop_strings: tuple[str, ...]
    stop_ids: frozenset[int]
    logprobs: int | None
    schema: Mapping[str, Any] | None


def checked_options(options: Options, end_ids: frozenset[int], vocabulary_size: int) -> CheckedOptions:
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        raise InputError(
            f"there is no option {unknown[0]!r}; choose from {', '.join(Options.__annotations__)}"
        )
    limit, stop_at_eos = options.get("max_tokens", DEFAULT_MAX_TOKENS), options.get("stop_at_eos", True)
    if not isinstance(stop_at_eos, bool):
        raise InputError(f"stop_at_eos must be True or False, not {stop_at_eos!r}")
    stop_ids = frozenset(
        checked_count(each, "each of stop_ids", 0, vocabulary_size - 1)
        for each in _one_or_many(options.get("stop_ids"))
    )
    logprobs = options.get("logprobs")
    return CheckedOptions(
        None if limit is None else checked_count(limit, "max_tokens", 0),
        replace(checked_sampler(options), biases=_biases(options.get("logit_bias"), vocabulary_size)),
        checked_stop_strings(options.get("stop")),
        stop_ids | end_ids if stop_at_eos else stop_ids,
        None if logprobs is None else checked_count(logprobs, "logprobs", 0, vocabulary_size),
        options.get("schema"),
    )


def checked_sampler(options: Options) -> Sampler:
    top_k, seed = options.get("top_k"), options.get("seed")
    top_k = 0 if top_k is None else checked_count(top_k, "top_k", 0)
    top_p = _number(options, "top_p", 1, 0, 1)
    min_p = _number(options, "min_p", 0, 0, 1)
    filters = top_k > 0 or top_p < 1 or min_p > 0  # which would do nothing to a greedy choice
    return Sampler(
        _number(options, "temperature", float(filters), 0, _LARGEST),
        top_k,
        top_p,
        _number(options, "repetition_penalty", 1, 1 / _MOST_PENALTY, _MOST_PENALTY),
        secrets.randbits(64) if seed is None else checked_count(seed, "seed", 0),
        min_p,
        _number(options, "presence_penalty", 0, -_MOST_PENALTY, _MOST_PENALTY),
        _number(options, "frequency_penalty", 0, -_MOST_PENALTY, _MOST_PENALTY),
    )


def checked_stop_strings(stop: object) -> tuple[str, ...]:
    strings = []
    for each in _one_or_many(stop):
        if not isinstance(each, str) or not each:
            advice = "; token ids go in stop_ids" if isinstance(each, Integral) else ""
            raise InputError(f"stop must hold strings that are not empty, not {each!r}{advice}")
        strings.append(each)
    return tuple(strings)


def _biases(given: object, vocabulary_size: int) -> tuple[tuple[int, float], ...]:
    if not isinstance(given, Mapping | None):
        raise InputError(f"logit_bias must map token ids to numbers, but is {given!r:.60}")
    return tuple(
        (
            checked_count(id, "each id in logit_bias", 0, vocabulary_size - 1),
            _number({"logit_bias": bias}, "logit_bias", 0, -_MOST_PENALTY, _MOST_PENALTY),
        )
        for id, bias in (given or {}).items()
    )


def _one_or_many(value: object) -> list[object]:
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]


def _number(options: Mapping[str, object], name: str, default: float, least: float, most: float) -> float:
    value = options.get(name)
    if value is None:
        return default
    if isinstance(value, bool) or not isinstance(value, Real) or value < least or not value <= most:
        span = f"of at least {least:g}" if most == _LARGEST else f"from {least:g} to {most:g}"
        raise InputError(f"{name} must be a finite number {span}, not {value!r}")
    return float(value)
