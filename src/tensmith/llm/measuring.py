"""Times a language model on random ids, which need no tokenizer."""

import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tensmith.api.model import Model
from tensmith.base.errors import InputError
from tensmith.llm.engine import Engine, Generation
from tensmith.llm.sampling import Sampler

if TYPE_CHECKING:
    from tensmith.profiling import MetricCollector, Report


class Speeds(NamedTuple):
    """Of all users together."""

    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    first_token_ms: float  # the users' median


def measure(
    engine: Engine, prompt_tokens: int, new_tokens: int, users: int, repeats: int, warmup: int
) -> Speeds:
    """The median of each figure. `new_tokens` are decoded after the one that the prompt gives."""
    random = np.random.default_rng(0)
    _require_room(engine, prompt_tokens + 1 + new_tokens)
    with ThreadPoolExecutor(users) as pool:
        rounds = [
            _round(engine, pool, _prompts(engine, random, users, prompt_tokens), new_tokens)
            for _ in range(warmup + repeats)
        ]
    return Speeds(*map(median, zip(*rounds[warmup:])))


def profile_step(
    engine: Engine,
    prompt_tokens: int,
    decodes: bool,
    collectors: "Iterable[MetricCollector]",
    runs: int | None,
    warmup: int | None,
) -> "Report":
    """Of the step that decodes a token after a prompt, or else of that prompt's last step."""
    latest: list[tuple[Model, dict[str, Any]]] = []

    def keep(model: Model, feeds: dict[str, Any]) -> None:
        latest[:] = [(model, feeds)]

    engine.watch_steps(keep)
    _require_room(engine, prompt_tokens + 1 + decodes)
    [prompt] = _prompts(engine, np.random.default_rng(0), 1, prompt_tokens)
    with closing(_generation(engine, prompt, 1 + decodes)) as generation:
        _finish(generation, 1 + decodes)
        [(model, feeds)] = latest
        report = model.profile(feeds, collectors, runs=runs, warmup=warmup)
    count, past = len(feeds["ids"]), feeds["positions"][0]
    return replace(
        report, name=f"{'decoding a token' if decodes else f'{count} tokens of a prompt'} after {past}"
    )


def _round(engine: Engine, pool: ThreadPoolExecutor, prompts: list[list[int]], new_tokens: int) -> Speeds:
    """All prompts come first, so that no step has both kinds of work."""
    with ExitStack() as stack:  # which also stops the threads after Ctrl-C

        def begin(limit: int) -> list[Generation]:
            return [stack.enter_context(closing(_generation(engine, each, limit))) for each in prompts]

        def seconds(generations: list[Generation], count: int) -> list[float]:
            start = time.perf_counter()
            return [end - start for end in pool.map(lambda each: _finish(each, count), generations)]

        waits = seconds(begin(1), 1)
        stack.close()
        seconds(generations := begin(1 + new_tokens), 1)  # their prompts are in the cache
        decoding = max(seconds(generations, new_tokens))
    return Speeds(
        sum(map(len, prompts)) / max(waits), len(prompts) * new_tokens / decoding, median(waits) * 1e3
    )


def _prompts(engine: Engine, random: np.random.Generator, count: int, length: int) -> list[list[int]]:
    return [random.integers(engine.vocabulary_size, size=length).tolist() for _ in range(count)]


def _generation(engine: Engine, prompt: list[int], limit: int) -> Generation:
    return engine.generate(prompt, Sampler(), limit, frozenset())


def _finish(generation: Generation, count: int) -> float:
    """Gives the time at which it had made `count` more tokens."""
    if sum(1 for _ in zip(range(count), generation)) < count:
        raise InputError("cache_mb has no room for the prompt and the new tokens")
    return time.perf_counter()


def _require_room(engine: Engine, tokens: int) -> None:
    if tokens > engine.context_length:
        raise InputError(f"that takes {tokens} tokens, past the context length of {engine.context_length}")
