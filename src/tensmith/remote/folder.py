"""A session's files, on the server."""

import errno
import os
import secrets
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from tensmith.base.errors import InputError, RemoteError
from tensmith.remote.content import ContentCache, fingerprint

DOWNLOAD_BYTES = 4 << 20
_MAX_NAME_BYTES = 255


class Folder:
    def __init__(self, path: Path, cache: ContentCache) -> None:
        self._path, self.cache = path, cache

    def path(self, name: str) -> Path:
        """Names have no folders, and links are refused, so none leads anywhere else."""
        plain = name.isprintable() and "/" not in name and "\\" not in name and name not in ("", ".", "..")
        if not plain or len(name.encode()) > _MAX_NAME_BYTES or (self._path / name).is_symlink():
            raise InputError(
                f"{name!r:.300} is not the name of a file in the session's folder: "
                f"a name has 1 to {_MAX_NAME_BYTES} printable bytes, and no slashes"
            )
        return self._path / name

    def existing(self, name: str) -> Path:
        if not (path := self.path(name)).is_file():
            raise InputError(f"the session's folder has no file {name!r}")
        return path

    def read(self, name: str, offset: int) -> tuple[int, NDArray[np.uint8]]:
        """The file's size, and its next piece."""
        with self.existing(name).open("rb", buffering=0) as file:
            piece = os.pread(file.fileno(), DOWNLOAD_BYTES, offset)
            return os.fstat(file.fileno()).st_size, np.frombuffer(piece, np.uint8)

    def take_from_cache(self, name: str, fingerprint: str, digest: str) -> bool:
        path, partial = self.path(name), _partial(self._path)
        if found := self.cache.link(fingerprint, digest, partial):
            partial.replace(path)
            partial.unlink(missing_ok=True)  # renaming does nothing if both are links to one file
        return found


class Upload:
    """A file that gets its name once it is whole. Chunks have no reply, so a failure waits for `finish`."""

    def __init__(self, folder: Folder, name: str, size: int) -> None:
        self._path, self._size, self._cache = folder.path(name), size, folder.cache
        self._partial = _partial(self._path.parent)
        self._digest = xxhash.xxh3_128()
        self._received = 0
        self._failure: OSError | None = None
        self._file = self._partial.open("x+b")
        try:
            space = os.fstatvfs(self._file.fileno())
            if size > space.f_bavail * space.f_frsize:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if size:
                os.posix_fallocate(self._file.fileno(), 0, size)  # which also makes the writes faster
        except OSError as error:
            self.discard()
            raise self._cannot_store(error) from None

    def write(self, chunk: NDArray[Any]) -> None:
        self._received += chunk.nbytes
        if self._failure is None and self._received <= self._size:
            try:
                self._digest.update(chunk.data)
                self._file.write(chunk.data)
                self._file.flush()
            except OSError as error:
                self._failure = error

    def finish(self) -> None:
        if self._failure:
            raise self._cannot_store(self._failure)
        if self._received != self._size:
            raise RemoteError(f"an upload of {self._size:,} bytes brought {self._received:,}")
        self._partial.replace(self._path)
        self._cache.add(self._path, fingerprint(self._file.fileno(), self._size), self._digest.hexdigest())

    def discard(self) -> None:
        self._partial.unlink(missing_ok=True)
        self._file.raw.close()  # with no flush, which would fail again on a full disk

    def _cannot_store(self, error: OSError) -> RemoteError:
        return RemoteError(f"the server cannot store {self._size:,} bytes: {error.strerror}")


def _partial(folder: Path) -> Path:
    return folder / f".{secrets.token_hex(8)}.partial"
