"""Memory maps with one owner: for arenas, code and artifacts.

Python's `mmap` would keep a descriptor open for each file, and cannot make a written page executable.
"""

import ctypes
import mmap
import os
import platform
import sys
from contextlib import closing, suppress
from functools import partial

from tensmith.base.errors import UnsupportedError
from tensmith.base.os.linux.libc import last_error, libc
from tensmith.base.resources import Resource

HUGE_PAGE = 2 << 20
_MADV_POPULATE_READ = 22  # unlike a read of the page, it fails with no signal
_MAP_FAILED = ctypes.c_void_p(-1).value

# A view of the whole address space follows pointers several times faster than ctypes does. That
# would also make a type for each size of array, which only the garbage collector frees.
ADDRESS_SPACE = memoryview((ctypes.c_char * (sys.maxsize & -8)).from_address(0)).cast("B")


class Mapping:
    """Private zeroed memory, or a shared read-only view of an open file. Failure is an `OSError`."""

    def __init__(self, kind: str, size: int, descriptor: int | None = None) -> None:
        huge = descriptor is None and size >= HUGE_PAGE // 2
        # Huge pages must start and end on their own boundaries. The slack is never touched.
        length = size + 2 * HUGE_PAGE if huge else max(size, 1)
        if descriptor is None:
            access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
            start = map_pages(length, access, flags)
        else:
            start = map_pages(length, mmap.PROT_READ, mmap.MAP_SHARED, descriptor)
        self._resource = Resource(kind, partial(libc().munmap, start, length))
        self.address: int = start + -start % HUGE_PAGE if huge else start
        self.size = size
        if huge:
            libc().madvise(start, length, mmap.MADV_HUGEPAGE)  # only a hint, so a refusal is harmless

    def view(self) -> memoryview:
        """The bytes. The view does not keep them mapped."""
        return ADDRESS_SPACE[self.address : self.address + self.size]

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
        reason = last_error().strerror
        mapping.close()
        raise UnsupportedError(f"this system's security policy forbids running generated code: {reason}")
    return mapping


def map_pages(length: int, access: int, flags: int, descriptor: int = -1) -> int:
    start: int = libc().mmap(None, length, access, flags, descriptor, 0)
    if start == _MAP_FAILED:
        raise last_error()
    return start


def reservable_bytes() -> int:
    """How much of the address space one sparse mapping may take. Some Arm kernels have only 39 bits."""
    return 1 << (42 if platform.machine() == "x86_64" else 36)


def zeroed_pages(size: int) -> mmap.mmap:
    """Private memory that lives as long as any view of it. A page takes room only once it is written."""
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def drop_pages(mapping: mmap.mmap) -> None:
    """Take a mapped file's pages out of this process."""
    with suppress(OSError):  # as when memory is locked
        mapping.madvise(mmap.MADV_DONTNEED)


def free(address: int) -> None:
    libc().free(address)


def return_freed_memory() -> None:
    """glibc would keep most of what was freed, wherever small live blocks lie among it."""
    if trim := getattr(libc(), "malloc_trim", None):
        trim(ctypes.c_size_t(0))
