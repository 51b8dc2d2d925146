"""Where a model runs: what the scheduler asks of it, and the answer for this process."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tensmith.api.model import Model
from tensmith.base.errors import UnsupportedError
from tensmith.base.resources import close_all
from tensmith.llm.sampling import Chooser
from tensmith.llm.steps import Chunk, KeyValueCache, Watcher
from tensmith.llm.stores import Budget


@dataclass(frozen=True)
class DecodeRequest:
    sampler: Chooser
    stop_ids: frozenset[int]
    end: int  # the most tokens, with the prompt's

    def is_met(self, history: Sequence[int]) -> bool:
        """For a history that ends with a generated id."""
        return len(history) >= self.end or history[-1] in self.stop_ids


class Backend(ABC):
    """It has one step at a time."""

    longest_burst = 0  # tokens that it would rather choose for itself, than be asked for one by one

    @abstractmethod
    def weight_bytes(self) -> int: ...

    @abstractmethod
    def run(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        """As `KeyValueCache.run`."""

    @abstractmethod
    def copy(self, sources: list[int], targets: list[int]) -> None:
        """A page of each store."""

    def burst(self, chunk: Chunk, history: list[int], request: DecodeRequest) -> list[int]:
        """Run `chunk`, choose the next id, run that, and so on for a while."""
        raise NotImplementedError

    def watch(self, watcher: Watcher) -> None:
        raise UnsupportedError("only a model on one worker can be profiled")

    @abstractmethod
    def close(self) -> None: ...


class InProcess(Backend):
    def __init__(self, model: Model, budgets: list[Budget]) -> None:
        with ExitStack() as stack:
            self._model, self._cache = stack.enter_context(model), KeyValueCache(model, budgets)
            stack.pop_all()

    def weight_bytes(self) -> int:
        return self._cache.streamed_bytes()

    def run(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        return self._cache.run(chunks)

    def copy(self, sources: list[int], targets: list[int]) -> None:
        self._cache.copy(sources, targets)

    def close(self) -> None:
        close_all([self._model.close, self._cache.close])  # the first waits for a run that is using the cache

    def watch(self, watcher: Watcher) -> None:
        self._cache.watcher = watcher
