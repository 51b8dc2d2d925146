"""What the groups of one worker have in common: its shared memory and its generated code."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensmith.base.errors import ClosedError
from tensmith.collectives.calls import arithmetic
from tensmith.collectives.code import Code
from tensmith.collectives.layout import CHUNK_ALIGNMENT, Host, port_bytes
from tensmith.collectives.memory import Heap, Pages, SharedMemory, whole_pages
from tensmith.runtime.memory import address_of

if TYPE_CHECKING:
    from tensmith.collectives.endpoint import Endpoint

_REDUCTION = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64, c_int64, c_int64)


class Place(NamedTuple):
    """Where a member of a group is: its number on the host, and two offsets in shared memory."""

    worker: int
    port: int
    scratch: int


class Worker:
    def __init__(self, memory: SharedMemory, index: int, hosts: int) -> None:
        self.memory, self.index, self.hosts = memory, index, hosts
        self.code = Code()
        self.endpoints: list[Endpoint] = []
        self._heap: Heap | None = Heap(memory.pages, index)

    @staticmethod
    def count(memory: SharedMemory) -> int:
        return int(memory.pages.slots[Host.WORKERS])

    @property
    def heap(self) -> Heap:
        if self._heap is None:
            raise ClosedError("the communicator is closed")
        return self._heap

    @property
    def pages(self) -> Pages:
        return self.heap.pages

    def first_places(self) -> list[Place]:
        """Those of the group of all workers are fixed, so that nobody has to be asked."""
        count = self.count(self.memory)
        starts = map(self.pages.region, range(count))
        return [Place(i, start, start + whole_pages(port_bytes(count))) for i, start in enumerate(starts)]

    def offset_of(self, array: NDArray[Any]) -> int:
        return address_of(array) - self.pages.address

    def can_lend(self, scratch: NDArray[np.uint8], user: Endpoint) -> bool:
        """Whether peers can reach `scratch`, and no other group has it."""
        offset, others = self.offset_of(scratch), (item for item in self.endpoints if item is not user)
        own = self.pages.region(self.index) <= offset < self.pages.region(self.index + 1)
        taken = any(np.may_share_memory(scratch, other.scratch) for other in others)
        return own and offset % CHUNK_ALIGNMENT == 0 and not taken

    def combine(self, out: NDArray[Any], sources: Sequence[NDArray[Any]], op: str, divisor: int) -> None:
        self.heap  # noqa: B018  (raises once closed)
        addresses = (c_void_p * len(sources))(*map(address_of, sources))
        kernel = _REDUCTION(self.code.reduction(*arithmetic(out.dtype.name, op)))
        kernel(address_of(out), addresses, len(sources), out.nbytes, divisor)

    def reset(self) -> None:
        for endpoint in self.endpoints:
            endpoint.reset()
        self.pages.slots[Host.FAULT] = 0

    def close(self) -> None:
        if self._heap is not None:
            self._heap.retire()
            self._heap = None
            while self.endpoints:
                self.endpoints.pop().release()
            self.code.close()
