"""Gives both engines the same work: token ids in, and the likeliest next ones out."""

import itertools
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.engines import Run

RIVALS = {"native": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


@dataclass(frozen=True)
class Work:
    prompt: list[int]
    new_tokens: int
    users: int = 1

    @property
    def tokens(self) -> int:
        """How many go through the model. The last new one does not."""
        return (len(self.prompt) + self.new_tokens - 1) * self.users

    def prompts(self) -> Iterator[list[int]]:
        """Each starts with another token, so that no engine can reuse a prefix."""
        return ([first, *self.prompt[1:]] for first in itertools.cycle(range(100, 10_000)))


def load_tensmith(checkpoint: Path, work: Work, **options: Any) -> Run:
    """A run returns how many bytes of weights a token streams."""
    from tensmith import llm

    model, prompts = llm.load(checkpoint, **options), work.prompts()

    def run() -> int:
        stream = model.generate_ids(next(prompts), max_tokens=work.new_tokens, stop_at_eos=False)
        if len(list(stream)) != work.new_tokens or stream.cached_tokens:
            raise RuntimeError("Tensmith did less work than its rival")
        return model.weight_bytes

    return run


def _open_llama_cpp(file: Path, tokens: int, threads: int, **options: Any) -> Any:
    from llama_cpp import Llama

    return Llama(
        str(file), n_ctx=tokens, n_threads=threads, n_threads_batch=threads, verbose=False, **options
    )


def load_llama_cpp(file: Path, work: Work, threads: int, flash_attention: bool) -> Run:
    """It skips the wrapper's sampler and text handling, which cost time that is not llama.cpp's."""
    from llama_cpp import llama_get_logits_ith

    model = _open_llama_cpp(file, work.tokens, threads, flash_attn=flash_attention, no_perf=True)
    prompts, shape = work.prompts(), (model.n_vocab(),)

    def run() -> None:
        model.reset()
        ids = next(prompts)
        for _ in range(work.new_tokens):
            model.eval(ids)
            ids = [int(np.ctypeslib.as_array(llama_get_logits_ith(model.ctx, -1), shape).argmax())]

    return run


def llama_cpp_logits(file: Path, ids: list[int], threads: int) -> NDArray[np.float32]:
    with closing(_open_llama_cpp(file, len(ids), threads, logits_all=True)) as model:
        model.eval(ids)
        return model.scores[: len(ids)]


def llama_cpp_features() -> str:
    """The instruction sets that it was built with."""
    from llama_cpp import llama_print_system_info

    parts = llama_print_system_info().decode().removeprefix("CPU :").split("|")
    return " ".join(part.split("=")[0].strip() for part in parts if part.strip().endswith("= 1"))
