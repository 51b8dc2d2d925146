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
from tensmith.runtime.pages import PAGE, SEGMENT, TILE_TOKENS

_LISTS = ("ids", "positions", "is_long", "slots", "wanted", "pages", "tiles", "spans")
_FEW_CHUNKS = 16  # with fewer, a token that is decoded shares its segments among threads

Watcher: TypeAlias = Callable[[Model, dict[str, Any]], None]  # is shown each step's feeds


class Chunk(NamedTuple):
    """A sequence's next `ids`, after `past` earlier ones. Logits are wanted at its last `rows` positions."""

    ids: Sequence[int]
    past: int
    pages: Sequence[int]
    rows: int
    is_long: bool = False  # whether the whole sequence is past `Settings.longest_short`


def cache_names(layers: int) -> list[str]:
    return [f"cache{layer}" for layer in range(layers)]


def feeds_of(chunks: Sequence[Chunk]) -> dict[str, NDArray[Any]]:
    """All but the caches. `Decoder` says what each is."""
    ids, places, is_long, slots, wanted, pages, tiles, spans = lists = [list[Any]() for _ in _LISTS]
    states = 0
    for chunk in chunks:
        first, table, count = len(ids), len(pages), len(chunk.ids)
        positions = range(chunk.past, chunk.past + count)
        ids += chunk.ids
        places += positions
        is_long += [chunk.is_long] * count
        slots += [chunk.pages[at // PAGE] * PAGE + at % PAGE for at in positions]
        wanted += range(first + count - chunk.rows, first + count)
        pages += chunk.pages[: positions[-1] // PAGE + 1]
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
    feeds = {name: np.array(values, np.int64) for name, values in zip(_LISTS, lists)}
    return feeds | {"states": np.empty((states, 0), np.int64)}


class KeyValueCache:
    """`capacity` pages for each layer. It does not know what they hold: each run is told."""

    watcher: Watcher | None = None

    def __init__(self, model: Model, capacity: int) -> None:
        inputs = [each for each in model.inputs if each.name.startswith("cache")]
        self._model, self._names = model, [each.name for each in inputs]
        types = [((capacity, *map(int, each.shape[1:])), np.dtype(each.dtype)) for each in inputs]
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
        feeds = feeds_of(chunks) | dict(zip(self._names, self._open_layers()))
        if self.watcher:
            self.watcher(self._model, feeds)
        return self._model.run(feeds)[0]

    def copy(self, source: int, target: int) -> None:
        for layer in self._open_layers():
            self._memory.copy(layer, source, target)

    def streamed_bytes(self) -> int:
        """The weights that a token reads: what the kernels touch, less what grows with the tokens."""

        def touched(tokens: int) -> int:
            layers = self._open_layers()
            with closing(memory_beside(self._model)) as memory:
                spare = [memory.zeros((1, *layer.shape[1:]), layer.dtype) for layer in layers]
                feeds = feeds_of([Chunk([0] * tokens, 0, [0], tokens)]) | dict(zip(self._names, spare))
                calls = self._model._executable.trace(feeds).calls
            return sum(call.bytes for call in calls if "pages" not in call.name)

        return 2 * touched(1) - touched(2)

    def close(self) -> None:
        self._resource.close()

    def _open_layers(self) -> list[Any]:
        layers = self._layers.copy()
        if self._resource.closed:
            raise ClosedError("the model is closed")
        return layers
