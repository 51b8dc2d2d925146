"""Where a model runs: what the engine asks of it, and the answer for this process."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tensmith.api.model import Model
from tensmith.llm.sampling import Chooser
from tensmith.llm.steps import KeyValueCache, streamed_bytes


@dataclass(frozen=True)
class DecodeRequest:
    sampler: Chooser
    stop_ids: frozenset[int]
    end: int  # the most tokens, with the prompt's

    def is_met(self, history: Sequence[int]) -> bool:
        """For a history that ends with a generated id."""
        return len(history) >= self.end or history[-1] in self.stop_ids


class Backend(Protocol):
    """A cache is freed when it is dropped. Any number of threads may call, each with a cache of its own."""

    def weight_bytes(self) -> int: ...

    def new_cache(self) -> Any: ...

    def copy(self, source: Any, target: Any, count: int) -> None: ...

    def run(
        self, cache: Any, ids: Sequence[int], past: int, positions: int, length: int
    ) -> NDArray[np.float32]:
        """As `KeyValueCache.run`."""

    def extend(
        self, cache: Any, history: list[int], past: int, request: DecodeRequest, eager: bool
    ) -> list[int]:
        """Run `history[past:]`, and give the next id. Unless `eager`, it may run that too, and so on."""

    def free(self, cache: Any) -> None: ...

    def close(self) -> None: ...


class InProcess:
    def __init__(self, model: Model, context_length: int) -> None:
        self._model, self._context_length = model, context_length

    def weight_bytes(self) -> int:
        return streamed_bytes(self._model)

    def new_cache(self) -> KeyValueCache:
        return KeyValueCache(self._model, self._context_length)

    def copy(self, source: KeyValueCache, target: KeyValueCache, count: int) -> None:
        target.copy_from(source, count)

    def run(
        self, cache: KeyValueCache, ids: Sequence[int], past: int, positions: int, length: int
    ) -> NDArray[np.float32]:
        return cache.run(ids, past, positions, length)

    def extend(
        self, cache: KeyValueCache, history: list[int], past: int, request: DecodeRequest, eager: bool
    ) -> list[int]:
        return [int(request.sampler.choose(cache.run(history[past:], past, 1, len(history))[0], history))]

    def free(self, cache: KeyValueCache) -> None:
        cache.close()

    def close(self) -> None:
        self._model.close()
