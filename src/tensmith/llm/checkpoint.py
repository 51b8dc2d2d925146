"""Finds a checkpoint, and identifies its contents."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import xxhash

from tensmith.api.digests import digest_file
from tensmith.api.hub import SCHEME
from tensmith.base.errors import ModelError, UnsupportedError
from tensmith.base.files import checked_path
from tensmith.llm.adapters import ADAPTER_CONFIG, Adapted, Adapter
from tensmith.llm.architectures import read_settings
from tensmith.llm.config import CONFIG, GENERATION_CONFIG, Config, read_if_present
from tensmith.llm.gguf.names import SUFFIX, choice_of, is_gguf
from tensmith.llm.gguf.opening import open_gguf
from tensmith.llm.hub import adapter_snapshot, gguf_file, snapshot
from tensmith.llm.tensor_files import FLOAT_TYPES, Tensors, TensorSource, weight_files

if TYPE_CHECKING:
    from tensmith.llm.coded import Repacker

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


def locate(source: str | os.PathLike[str], fetch: Callable[[str], Path] = snapshot) -> Path:
    """A folder or a GGUF file, here or in the hub's cache."""
    text = checked_path(source, "a folder, a GGUF file, or the name of a model on the hub")
    path = os.path.expanduser(text)
    if os.path.isdir(path) or is_gguf(path):
        return Path(path)
    if text.lower().endswith(SUFFIX) and not os.path.exists(path):
        if not text.startswith(SCHEME):
            raise ModelError(f"there is no file '{text}'. One on the hub is {SCHEME}OWNER/REPO/FILE{SUFFIX}")
        return gguf_file(text)
    if os.path.exists(path):
        raise ModelError(
            f"'{text}' is a file: give a GGUF file, or the folder that holds config.json and the weights"
        )
    if not isinstance(source, str) or not _HUB_NAME.fullmatch(name := text.removeprefix(SCHEME)):
        raise ModelError(f"there is no folder '{text}'")
    return fetch(name)


def locate_adapter(source: str | os.PathLike[str] | None) -> Path | None:
    if source is None:
        return None
    if is_gguf(path := locate(source, adapter_snapshot)):
        raise UnsupportedError(f"the adapter '{path}' is a GGUF file: give the folder that PEFT saved")
    return path.absolute()


class Checkpoint:
    """The settings and weight files of a folder or a GGUF file. No tensor has been read yet."""

    def __init__(self, path: Path, adapter: Path | None = None) -> None:
        """An adapter in the folder itself applies unless another is given, as in `transformers`."""
        self.path, has_own = path, (path / ADAPTER_CONFIG).exists()
        self._gguf = open_gguf(path) if is_gguf(path) else None
        if self._gguf:
            from tensmith.llm.gguf.settings import read_gguf_settings

            self.settings, self.files = read_gguf_settings(self._gguf), self._gguf.parts
        elif has_own and not (path / CONFIG).exists():
            raise ModelError(f"'{path}' holds only an adapter: load its base model, with this as the adapter")
        elif not (path / CONFIG).exists() and (choice := choice_of(each.name for each in path.glob("*"))):
            raise ModelError(f"'{path}' has no {CONFIG}: give the path of a GGUF file in it, {choice}")
        else:
            self.settings, self.files = read_settings(path), weight_files(path)
        stored = self._gguf.tensors.values() if self._gguf else ()
        self.is_quantised = any(each.tensor_type.name not in FLOAT_TYPES for each in stored)
        self.adapter_folder = adapter or (path.absolute() if has_own else None)
        self.adapter = Adapter(self.adapter_folder) if self.adapter_folder else None
        self._all_files = self.files + (self.adapter.files if self.adapter else [])
        self._stamps = _stamps(self._all_files)

    def tensors(self, prefix: str, repack: "Repacker") -> TensorSource:
        own: TensorSource
        if self._gguf:
            from tensmith.llm.gguf.tensors import GgufTensors

            own = GgufTensors(self._gguf, self.settings, repack)
        else:
            own = Tensors(self.files, prefix)
        return Adapted(own, prefix, self.adapter) if self.adapter else own

    def suppressed_ids(self) -> tuple[int, ...]:
        """Tokens that must never be chosen. Gemma 4 12B would put its marks of images and sounds in text."""
        if self._gguf:
            config = self._gguf.section("tokenizer.ggml")
        else:
            config = Config(read_if_present(self.path / GENERATION_CONFIG), file=GENERATION_CONFIG)
        ids = config.get("suppress_tokens", [])
        if not isinstance(ids, list) or not all(type(id) is int for id in ids):
            raise config.malformed("suppress_tokens", "a list of ids")
        return tuple(id for id in ids if 0 <= id < self.settings.vocabulary)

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
            raise ModelError(f"cannot read the weights in '{self.path}': {error}") from None
        return xxhash.xxh3_128_hexdigest("".join(parts).encode())

    def require_unchanged(self) -> None:
        """Refuse what was built from other content than was hashed, as it would poison the cache."""
        if _stamps(self._all_files) != self._stamps:
            raise ModelError(f"the weights in '{self.path}' changed while they were being compiled")


def _stamps(files: Sequence[Path]) -> list[tuple[int, ...]]:
    try:
        return [(each.st_ino, each.st_size, each.st_ctime_ns) for each in map(os.stat, files)]
    except OSError as error:
        raise ModelError(f"cannot read '{error.filename}': {error.strerror}") from None
