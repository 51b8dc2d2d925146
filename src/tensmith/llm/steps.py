"""Runs one worker's compiled program on a batch, over its paged key-value cache."""

import math
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensmith.api.model import Model
from tensmith.base.errors import ClosedError, InputError
from tensmith.base.resources import Resource, close_all
from tensmith.llm.cache_memory import memory_beside
from tensmith.llm.stores import Budget, Store
from tensmith.runtime.pages import PAGE, SEGMENT, TILE_TOKENS

_LISTS = ("ids", "positions", "is_long", "wanted", "tiles", "spans")
_STATE_LISTS = ("sources", "targets", "starts", "offsets", "lasts")
_FEW_CHUNKS = 16  # with fewer, a token that is decoded shares its segments among threads

Watcher: TypeAlias = Callable[[Model, dict[str, Any]], None]  # is shown each step's feeds


class Chunk(NamedTuple):
    """A sequence's next `ids`, after `past` earlier ones. Logits are wanted at its last `rows` positions."""

    ids: Sequence[int]
    past: int
    tables: Sequence[Sequence[int]]  # of pages, for each store
    rows: int
    is_long: bool = False  # whether the whole sequence is past `Settings.longest_short`


def feeds_of(chunks: Sequence[Chunk], stores: Sequence[Store]) -> dict[str, NDArray[Any]]:
    """All but the caches. `architectures/batch.py` says what each is."""
    lists, states = _token_lists(chunks)
    for number, store in enumerate(stores):
        lists |= (_state_lists if store.is_state else _key_lists)(chunks, number)
    feeds = {name: np.array(values, np.int64) for name, values in lists.items()}
    return feeds | {"states": np.empty((states, 0), np.int64)}


def _key_lists(chunks: Sequence[Chunk], store: int) -> dict[str, list[Any]]:
    slots, pages = list[int](), list[int]()
    for chunk in chunks:
        table, end = chunk.tables[store], chunk.past + len(chunk.ids)
        slots += [table[at // PAGE] * PAGE + at % PAGE for at in range(chunk.past, end)]
        pages += table[: -(-end // PAGE)]
    return {f"slots{store}": slots, f"pages{store}": pages}


def _state_lists(chunks: Sequence[Chunk], store: int) -> dict[str, list[Any]]:
    sources, targets, starts, offsets, lasts = lists = [list[int]() for _ in _STATE_LISTS]
    for chunk in chunks:
        table, positions = chunk.tables[store], range(chunk.past, chunk.past + len(chunk.ids))
        starts.append(first := len(sources))
        sources += [table[(at - 1) // PAGE] if at else -1 for at in positions]
        targets += [table[at // PAGE] for at in positions]
        offsets += range(len(positions))
        lasts += [first + at - chunk.past for at in positions if at == positions[-1] or (at + 1) % PAGE == 0]
    starts.append(len(sources))
    return dict(zip(_STATE_LISTS, lists))


def _token_lists(chunks: Sequence[Chunk]) -> tuple[dict[str, list[Any]], int]:
    """Also gives the count of attention's states."""
    ids, places, is_long, wanted, tiles, spans = lists = [list[Any]() for _ in _LISTS]
    states = pages = 0
    for chunk in chunks:
        first, table, count = len(ids), pages, len(chunk.ids)
        ids += chunk.ids
        places += range(chunk.past, chunk.past + count)
        is_long += [chunk.is_long] * count
        wanted += range(first + count - chunk.rows, first + count)
        pages += -(-(chunk.past + count) // PAGE)
        if count == 1 and len(chunks) < _FEW_CHUNKS:
            segments = range(chunk.past // SEGMENT + 1)
            tiles += [(first, 1, chunk.past, table, each, each + 1, states + each) for each in segments]
            spans.append(states)
            states += len(segments)
            continue
        for top in reversed(range(0, count, TILE_TOKENS)):  # the last cost most, so they go first
            height, position = min(count - top, TILE_TOKENS), chunk.past + top
            end = (position + height - 1) // SEGMENT + 1
            tiles.append((first + top, height, position, table, 0, end, states + top))
        spans += range(states, states + count)
        states += count
    spans.append(states)
    return dict(zip(_LISTS, lists)), states


class KeyValueCache:
    """The pages of each layer. It does not know what they hold: each run is told."""

    watcher: Watcher | None = None

    def __init__(self, model: Model, budgets: list[Budget]) -> None:
        inputs = [each for each in model.inputs if each.name.startswith("cache")]
        self._model, self._names = model, [each.name for each in inputs]
        self._stores = [each.store for each in budgets]
        self._owners = [int(str(each.shape[0]).removeprefix("capacity")) for each in inputs]
        types = [
            ((budgets[store].capacity, *map(int, each.shape[1:])), np.dtype(each.dtype))
            for each, store in zip(inputs, self._owners)
        ]
        self._memory, self._layers = memory_beside(model), list[Any]()
        self._resource = Resource("caches", partial(close_all, [self._layers.clear, self._memory.close]))
        try:
            self._layers += [self._memory.zeros(shape, dtype) for shape, dtype in types]
        except BaseException as error:
            self.close()
            if not isinstance(error, MemoryError):
                raise
            size = sum(math.prod(shape) * dtype.itemsize for shape, dtype in types)
            raise InputError(
                f"there is no memory for a cache of {size:,} bytes: lower cache_mb ({error})"
            ) from None

    def run(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        """The wanted logits of each chunk in turn."""
        feeds = feeds_of(chunks, self._stores) | dict(zip(self._names, self._open_layers()))
        if self.watcher:
            self.watcher(self._model, feeds)
        return self._model.run(feeds)[0]

    def copy(self, sources: list[int], targets: list[int]) -> None:
        for layer, store in zip(self._open_layers(), self._owners):
            self._memory.copy(layer, sources[store], targets[store])

    def streamed_bytes(self) -> int:
        """The weights that a token reads: what the kernels touch, less what grows with the tokens."""

        def touched(tokens: int, *left_out: str) -> int:
            layers = self._open_layers()
            with closing(memory_beside(self._model)) as memory:
                spare = [memory.zeros((1, *layer.shape[1:]), layer.dtype) for layer in layers]
                chunk = Chunk([0] * tokens, 0, [[0]] * len(self._stores), tokens)
                feeds = feeds_of([chunk], self._stores) | dict(zip(self._names, spare))
                calls = self._model._executable.trace(feeds).calls
            return sum(call.bytes for call in calls if not any(word in call.name for word in left_out))

        # Each token reads experts of its own.
        return touched(1, "pages") + touched(1, "pages", "expert") - touched(2, "pages", "expert")

    def close(self) -> None:
        self._resource.close()

    def _open_layers(self) -> list[Any]:
        layers = self._layers.copy()
        if self._resource.closed:
            raise ClosedError("the model is closed")
        return layers
