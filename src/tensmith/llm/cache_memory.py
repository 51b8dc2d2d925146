"""Where the arrays lie that a program updates from step to step: in the host's memory, or in a GPU's."""

import math
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensmith.api.model import Model
from tensmith.base.os import physical_memory, zeroed_pages


class CacheMemory(Protocol):
    """A run takes its arrays as donated feeds, updates them where they lie, and gives the rest to NumPy."""

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        """Raises `MemoryError` if there is no room."""

    def copy(self, array: Any, source: int, target: int) -> None:
        """`array[target] = array[source]`, before any later run."""

    def room(self) -> int:
        """The bytes that arrays could take."""

    def close(self) -> None:
        """Free all its arrays. A run that is using them must have ended."""


class HostMemory:
    """An array takes room only as it is written, and is freed with its last reference."""

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        count = math.prod(shape)
        try:
            pages = zeroed_pages(max(count * np.dtype(dtype).itemsize, 1))
        except (OSError, OverflowError):
            raise MemoryError("the system refused it") from None
        return np.frombuffer(pages, dtype, count).reshape(shape)

    def copy(self, array: NDArray[Any], source: int, target: int) -> None:
        array[target] = array[source]

    def room(self) -> int:
        return physical_memory()

    def close(self) -> None:
        pass


def memory_beside(model: Model) -> CacheMemory:
    """On the device that runs `model`."""
    if (device := model._executable.device) == "cpu":
        return HostMemory()
    from tensmith.runtime.cuda.resident import ResidentMemory

    return ResidentMemory(device)
