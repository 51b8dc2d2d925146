"""Runs one worker's compiled program over its key-value cache."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.api.model import Model
from tensmith.base.errors import ClosedError, InputError
from tensmith.base.os import zeroed_pages
from tensmith.base.resources import Resource

LEAST_CAPACITY = 1024


def cache_names(layers: int) -> list[str]:
    return [f"cache{layer}" for layer in range(layers)]


def streamed_bytes(model: Model) -> int:
    """The weights that a token reads: what the kernels touch, less the part that grows with the tokens."""

    def touched(tokens: int) -> int:
        sizes = {"tokens": tokens, "rows": tokens, "past": 0, "length": tokens, "capacity": 2}
        feeds = {
            each.name: np.zeros(
                [sizes[size] if isinstance(size, str) else size for size in each.shape], each.dtype
            )
            for each in model.inputs
        }
        return sum(call.bytes for call in model._executable.trace(feeds).calls)

    return 2 * touched(1) - touched(2)


class KeyValueCache:
    """One sequence's keys and values. It does not know which of them are valid: each run is told."""

    def __init__(self, model: Model, context_length: int) -> None:
        self._model, self._context_length = model, context_length
        _, _, _, _, *self._inputs = model.inputs
        self._names = [each.name for each in self._inputs]
        self._layers: list[NDArray[Any]] = []
        self._resource = Resource("caches", self._layers.clear)

    def run(self, ids: Sequence[int], past: int, positions: int, length: int) -> NDArray[np.float32]:
        """Put `ids` after the first `past` tokens, which stay. Gives the logits at the last `positions`.

        `length` is that of the whole sequence, of which `ids` may be an early chunk.
        """
        feeds: dict[str, object] = dict(zip(self._names, self._with_room(past, past + len(ids))))
        feeds["ids"] = np.array(ids, np.int64)
        for name, size in (("past", past), ("rows", positions), ("length", length)):
            feeds[name] = np.empty((size, 0), np.float32)
        logits, *layers = self._model.run(feeds)
        self._keep(layers)
        return logits

    def copy_from(self, other: "KeyValueCache", count: int) -> None:
        for theirs, ours in zip(other._with_room(count, count), self._with_room(0, count)):
            ours[:, :, :count] = theirs[:, :, :count]

    def close(self) -> None:
        self._resource.close()

    def _with_room(self, past: int, needed: int) -> list[NDArray[Any]]:
        layers = self._layers.copy()
        if self._resource.closed:
            raise ClosedError("the model is closed")
        if layers and layers[0].shape[2] >= needed:
            return layers
        grown = self._allocate(min(max(2 * needed, LEAST_CAPACITY), self._context_length))
        for old, new in zip(layers, grown):
            new[:, :, :past] = old[:, :, :past]
        self._keep(grown)
        return grown

    def _allocate(self, capacity: int) -> list[NDArray[Any]]:
        _, groups, _, width = self._inputs[0].shape
        shape, dtype = (len(self._inputs), 2, int(groups), capacity, int(width)), self._inputs[0].dtype
        size = math.prod(shape) * np.dtype(dtype).itemsize
        try:
            memory = zeroed_pages(size)
        except OSError:
            raise InputError(
                f"there is no memory for a cache of {capacity:,} tokens ({size:,} bytes)"
            ) from None
        return list(np.frombuffer(memory, dtype).reshape(shape))

    def _keep(self, layers: list[NDArray[Any]]) -> None:
        self._layers[:] = layers
        if self._resource.closed:  # by another thread, meanwhile
            self._layers.clear()
