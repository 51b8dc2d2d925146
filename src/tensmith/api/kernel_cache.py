"""The compile cache's folder of kernels, which serve any model and any shape that needs the same code.

A file is named by the hash of the compiler and of the kernel's LLVM. It holds a SHA-256 of that name and of
the code, then the code. Its time of modification is the time of its last use.
"""

import hashlib
import os
import re
import time
from contextlib import suppress
from pathlib import Path

from tensmith.api.digests import digest_compiler
from tensmith.base.errors import TensmithError
from tensmith.base.files import atomic_write
from tensmith.base.kernel_store import KernelStore

MOST_KERNELS = 4096  # so that listing them stays quick
LARGEST_BYTES = 256_000
_ABANDONED_SECONDS = 60

_KERNEL = re.compile(r"[0-9a-f]{64}")
_PARTIAL = re.compile(r"\.[0-9a-f]{48}\.[0-9a-f]+\.partial")  # as `atomic_write` names them


class KernelCache(KernelStore):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._new: dict[Path, bytes] = {}

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        if content != _sealed(path, code := content[32:]):
            return None
        with suppress(OSError):
            os.utime(path)
        return code

    def put(self, key: str, code: bytes) -> None:
        path = self._path(key)
        if len(content := _sealed(path, code)) <= LARGEST_BYTES:
            self._new[path] = content

    def save(self) -> None:
        """Write what `put` was given. Whoever else writes one of these files writes the same bytes."""
        with suppress(OSError, TensmithError):
            for path, content in self._new.items():
                self._folder.mkdir(mode=0o700, exist_ok=True)
                with atomic_write(path) as file:
                    file.write(content)
        self._new.clear()

    def surely_fits(self, room: int) -> bool:
        """Judged by their number, which spares a look at each file."""
        count = len(self._names())
        return count <= MOST_KERNELS and count * LARGEST_BYTES <= room

    def entries(self) -> list[tuple[Path, int]]:
        """Each file and its size, the most recently used first."""
        found = []
        for name in filter(_KERNEL.fullmatch, self._names()):
            with suppress(OSError):  # another process evicted it
                status = os.stat(f"{self._folder}/{name}")
                found.append((status.st_mtime_ns, name, status.st_size))
        return [(self._folder / name, size) for _, name, size in sorted(found, reverse=True)]

    def trim(self, room: int) -> int:
        """Keep the most recently used that fit, and give their size."""
        entries, kept = self.entries(), 0
        most = MOST_KERNELS if len(entries) <= MOST_KERNELS else MOST_KERNELS * 3 // 4  # so that this is rare
        for place, (path, size) in enumerate(entries):
            if place < most and kept + size <= room:
                kept += size
            else:
                with suppress(OSError):
                    path.unlink()
        for path in (self._folder / name for name in filter(_PARTIAL.fullmatch, self._names())):
            with suppress(OSError):
                if path.stat().st_mtime < time.time() - _ABANDONED_SECONDS:
                    path.unlink()
        return kept

    def _names(self) -> list[str]:
        try:
            return os.listdir(self._folder)
        except OSError:
            return []

    def _path(self, key: str) -> Path:
        return self._folder / hashlib.sha256(f"{digest_compiler()} {key}".encode()).hexdigest()


def _sealed(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest() + code
