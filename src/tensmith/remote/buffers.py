"""Memory for the tensors that a session keeps. Freed blocks are used again, which saves page faults."""

import numpy as np
from numpy.typing import NDArray

from tensmith.runtime.abi import ALIGNMENT
from tensmith.runtime.memory import address_of

MAX_IDLE_BYTES = 64 << 20
MAX_IDLE_BLOCKS = 256


class BufferPool:
    def __init__(self) -> None:
        self._idle: list[NDArray[np.uint8]] = []  # the most recently freed is last

    def take(self, size: int) -> NDArray[np.uint8]:
        """An aligned block of at least `size` bytes, and at most about twice that."""
        for index in reversed(range(len(self._idle))):
            if size <= self._idle[index].size <= 2 * size + ALIGNMENT:
                return self._idle.pop(index)
        block = np.empty(size + ALIGNMENT, np.uint8)
        return block[-address_of(block) % ALIGNMENT :]

    def give_back(self, block: NDArray[np.uint8]) -> None:
        self._idle = [*self._idle[1 - MAX_IDLE_BLOCKS :], block]
        excess = sum(each.size for each in self._idle) - MAX_IDLE_BYTES
        while excess > 0:
            excess -= self._idle.pop(0).size

    def close(self) -> None:
        self._idle.clear()
