"""Finds a checkpoint, and identifies its contents."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import xxhash

from tensmith.api.digests import digest_file
from tensmith.api.hub import SCHEME
from tensmith.base.errors import ModelError
from tensmith.base.files import checked_path
from tensmith.llm.adapters import ADAPTER_CONFIG, Adapter
from tensmith.llm.architectures import read_settings
from tensmith.llm.config import CONFIG
from tensmith.llm.hub import adapter_snapshot, snapshot
from tensmith.llm.tensor_files import weight_files

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def locate(source: str | os.PathLike[str], fetch: Callable[[str], Path] = snapshot) -> Path:
    """A folder as it is, or the snapshot of a model on the hub."""
    text = checked_path(source, "a folder, or the name of a model on the hub")
    path = os.path.expanduser(text)
    if os.path.isdir(path):
        return Path(path)
    if os.path.exists(path):
        raise ModelError(f"'{text}' is a file: give the folder that holds config.json and the weights")
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(name := text.removeprefix(SCHEME)):
        raise ModelError(f"there is no folder '{text}'")
    return fetch(name)


def locate_adapter(source: str | os.PathLike[str] | None) -> Path | None:
    return None if source is None else locate(source, adapter_snapshot).absolute()


class Checkpoint:
    """A folder's settings and weight files. No tensor has been read yet."""

    def __init__(self, folder: Path, adapter: Path | None = None) -> None:
        """An adapter in the folder itself applies unless another is given, as in `transformers`."""
        self.folder, has_own = folder, (folder / ADAPTER_CONFIG).exists()
        if has_own and not (folder / CONFIG).exists():
            raise ModelError(
                f"'{folder}' holds only an adapter: load its base model, with this as the adapter"
            )
        self.settings = read_settings(folder)
        self.files = weight_files(folder)
        self.adapter_folder = adapter or (folder.absolute() if has_own else None)
        self.adapter = Adapter(self.adapter_folder) if self.adapter_folder else None
        self._all_files = self.files + (self.adapter.files if self.adapter else [])
        self._stamps = _stamps(self._all_files)

    def digest(self) -> str:
        """A hash of all that decides the answers. Every byte is read: times and sizes can stay the same.

        XXH3 keeps up with memory, where SHA-256 would add a second for each gigabyte or two.
        """
        try:
            parts = [
                repr(self.settings),
                *(digest_file(file, xxhash.xxh3_128_digest) for file in self._all_files),
            ]
        except OSError as error:
            raise ModelError(f"cannot read the weights in '{self.folder}': {error}") from None
        return xxhash.xxh3_128_hexdigest("".join(parts).encode())

    def require_unchanged(self) -> None:
        """Refuse what was built from other content than was hashed, as it would poison the cache."""
        if _stamps(self._all_files) != self._stamps:
            raise ModelError(f"the weights in '{self.folder}' changed while they were being compiled")


def _stamps(files: Sequence[Path]) -> list[tuple[int, ...]]:
    try:
        return [(each.st_ino, each.st_size, each.st_ctime_ns) for each in map(os.stat, files)]
    except OSError as error:
        raise ModelError(f"cannot read '{error.filename}': {error.strerror}") from None
