"""What a model keeps of a sequence's past, and how the cache's budget is divided for that.

The cache has a *store* of pages for each kind of layer, and a sequence has a table of pages in each store.
Page `n` of a table is about the tokens from `n * PAGE` on. For attention it holds their keys and values. For
a recurrent layer it holds the state after the latest of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tensmith.base.numbers import checked_count
from tensmith.llm.architectures.settings import Settings
from tensmith.llm.sharding import shards
from tensmith.runtime.pages import PAGE, SEGMENT

CHUNK_TOKENS = 256  # of prompts, in one step
RELEASED = -1  # stands in a table for a page that is no longer needed
_USUAL_BYTES = 1 << 30
_USUAL_STREAMS = 8
_STATE_LANES = 32  # a panel of a state, with keys of 128, then stays in L1


@dataclass(frozen=True)
class Store:
    window: int | None = None
    is_state: bool = False  # which cannot be cut back to fewer tokens

    @property
    def keeps_all(self) -> bool:
        return self.window is None and not self.is_state

    def first_needed(self, computed: int) -> int:
        """The first page of a table that the next token reads. Attention reads whole segments."""
        if self.is_state:
            return max(computed - 1, 0) // PAGE
        return max(computed + 1 - self.window, 0) // SEGMENT * (SEGMENT // PAGE) if self.window else 0

    def most_held(self, context_length: int) -> int:
        """Pages, by one sequence."""
        span = (self.window + SEGMENT if self.window else PAGE) + CHUNK_TOKENS + PAGE
        return -(-(context_length if self.keeps_all else min(span, context_length)) // PAGE)


class Budget(NamedTuple):
    store: Store
    capacity: int  # pages
    most_idle: int  # that are kept for prompts that may come again


class CacheArray(NamedTuple):
    layer: int
    role: str
    store: int
    shape: tuple[int, ...]  # of one page
    dtype: str

    @property
    def name(self) -> str:
        return f"cache{self.store}_{self.role}{self.layer}"


def stores_of(settings: Settings) -> list[Store]:
    """One that keeps all comes first."""
    found = dict.fromkeys(_store(settings, layer) for layer in range(settings.layers))
    return sorted(found, key=lambda store: not store.keeps_all)


def cache_arrays(settings: Settings, dtype: str, rank: int, workers: int) -> list[CacheArray]:
    """One worker's. `dtype` is that of keys and values."""
    stores, arrays = stores_of(settings), []
    for layer in range(settings.layers):
        own, store = settings.at(layer), stores.index(_store(settings, layer))
        shard = shards(own, workers)[rank]
        if (recurrence := settings.recurrence) and settings.is_recurrent(layer):
            inputs = (recurrence.taps - 1, len(shard.recurrent) * recurrence.channels)
            arrays.append(CacheArray(layer, "inputs", store, inputs, "float32"))
            if recurrence.key_width:
                heads, lanes = (
                    len(shard.recurrent) * recurrence.sharing,
                    math.gcd(recurrence.value_width, _STATE_LANES),
                )
                shape = (heads, recurrence.value_width // lanes, recurrence.key_width, lanes)
                arrays.append(CacheArray(layer, "state", store, shape, "float32"))
        elif settings.key_source(layer) == layer:
            arrays.append(
                CacheArray(layer, "keys", store, (len(shard.groups), 2, PAGE * own.head_width), dtype)
            )
    return arrays


def budgets(settings: Settings, dtype: str, workers: int, cache_mb: int | None, room: int) -> list[Budget]:
    """By default there is enough for a whole context and a few streams, within half of `room` bytes."""
    stores = stores_of(settings)
    sizes, held = [0] * len(stores), [store.most_held(settings.context_length) for store in stores]
    for rank in range(workers):  # some keys may be on two
        for array in cache_arrays(settings, dtype, rank, workers):
            sizes[array.store] += math.prod(array.shape) * np.dtype(array.dtype).itemsize
    if cache_mb is not None:
        whole = idle = checked_count(cache_mb, "cache_mb", -(-sum(sizes) // 10**6)) * 10**6
    else:
        needs = (
            n * size * (1 if each.keeps_all else _USUAL_STREAMS) for each, n, size in zip(stores, held, sizes)
        )
        whole, idle = (
            max(min(max(_USUAL_BYTES, len(stores) * max(needs)), room // 2), sum(sizes)),
            _USUAL_BYTES,
        )
    return [*map(Budget, stores, _divided(whole, sizes, held), _divided(idle, sizes, held))]


def longest_sequence(budgets: Sequence[Budget], context_length: int) -> int:
    short = (each.capacity * PAGE for each in budgets if each.capacity < each.store.most_held(context_length))
    return min(short, default=context_length)


def _store(settings: Settings, layer: int) -> Store:
    return Store(is_state=True) if settings.is_recurrent(layer) else Store(settings.windows[layer])


def _divided(total: int, sizes: list[int], held: list[int]) -> list[int]:
    """Short sequences want as many pages of each store. Long ones want the first's, so it has half."""
    equal = total // sum(sizes)
    others = [min(equal, max(total // len(sizes) // size, most)) for size, most in zip(sizes[1:], held[1:])]
    return [(total - sum(count * size for count, size in zip(others, sizes[1:]))) // sizes[0], *others]
