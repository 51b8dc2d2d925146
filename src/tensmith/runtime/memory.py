"""Memory maps with one owner: for arenas, code and artifacts.

Python's `mmap` would keep a descriptor open for each file, and cannot make a written page executable.
"""

import ctypes
import mmap
import os
import sys
from contextlib import closing
from functools import partial
from typing import Any

from numpy.typing import NDArray

from tensmith.base.errors import UnsupportedError
from tensmith.base.os.linux.libc import libc
from tensmith.base.resources import Resource
from tensmith.runtime.abi import SLOT_BYTES

HUGE_PAGE = 2 << 20
_MADV_POPULATE_READ = 22  # unlike a read of the page, it fails with no signal
_MAP_FAILED = ctypes.c_void_p(-1).value

# Views of the whole address space, which follow pointers several times faster than ctypes does. It
# would also make a type for each size of array, which only the garbage collector frees.
_EVERYTHING = memoryview((ctypes.c_char * (sys.maxsize & -SLOT_BYTES)).from_address(0)).cast("B")
WORDS = _EVERYTHING.cast("q")  # indexed by address over `SLOT_BYTES`
_FIRST_FIELDS = WORDS[object.__basicsize__ // SLOT_BYTES :]  # of Python's objects, after their headers
BYTES_FROM_ONE = _EVERYTHING[1:]  # NumPy takes a buffer at address 0 for no buffer


class Mapping:
    """Private zeroed memory, or a shared read-only view of an open file. Failure is an `OSError`."""

    def __init__(self, kind: str, size: int, descriptor: int | None = None) -> None:
        huge = descriptor is None and size >= HUGE_PAGE // 2
        # Huge pages must start and end on their own boundaries. The slack is never touched.
        length = size + 2 * HUGE_PAGE if huge else max(size, 1)
        if descriptor is None:
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            start = libc().mmap(None, length, access, flags, -1, 0)
        else:
            start = libc().mmap(None, length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if start == _MAP_FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._resource = Resource(kind, partial(libc().munmap, start, length))
        self.address: int = start + -start % HUGE_PAGE if huge else start
        self.size = size
        if huge:
            libc().madvise(start, length, mmap.MADV_HUGEPAGE)  # only a hint, so a refusal is harmless

    def view(self) -> memoryview:
        """The bytes. The view does not keep them mapped."""
        return _EVERYTHING[self.address : self.address + self.size]

    def slots(self) -> memoryview:
        return self.view()[: self.size - self.size % SLOT_BYTES].cast("q")

    def close(self) -> None:
        self._resource.close()


def cache_in_huge_pages(descriptor: int, size: int) -> None:
    """Bring a file from disk into huge pages, where the system can. A plain read would use small ones."""
    with closing(Mapping("artifacts", size, descriptor)) as mapping:
        libc().madvise(mapping.address, size, mmap.MADV_HUGEPAGE)
        for start in range(mapping.address, mapping.address + size - HUGE_PAGE + 1, HUGE_PAGE):
            libc().madvise(start, mmap.PAGESIZE, _MADV_POPULATE_READ)
            libc().madvise(start, HUGE_PAGE, mmap.MADV_DONTNEED)  # stays cached, but not in this process


def map_code(image: bytes | memoryview) -> Mapping:
    """An executable copy of `image`. A copy also runs from a file system that is mounted `noexec`."""
    mapping = Mapping("code", len(image))
    mapping.view()[:] = image
    # On AArch64, Linux brings the instruction cache up to date as a page first becomes executable.
    if libc().mprotect(mapping.address, mapping.size, mmap.PROT_READ | mmap.PROT_EXEC):
        reason = os.strerror(ctypes.get_errno())
        mapping.close()
        raise UnsupportedError(f"this system's security policy forbids running generated code: {reason}")
    return mapping


def address_of(array: NDArray[Any]) -> int:
    """Read the field that `PyArray_DATA` reads, which NumPy's binary interface keeps in place.

    `array.ctypes.data` is several times slower, and ctypes' buffer protocol refuses read-only arrays.
    """
    return _FIRST_FIELDS[id(array) >> 3]
