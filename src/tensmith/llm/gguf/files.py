"""A GGUF file's metadata and tensors, from all of its parts."""

import mmap
import re
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFEndian, GGUFReader, GGUFValueType, ReaderTensor

from tensmith.base.errors import ModelError, UnsupportedError
from tensmith.base.os import drop_pages
from tensmith.llm.config import Config
from tensmith.llm.gguf.names import MAGIC, part_names

_LENGTH = struct.Struct("<Q")
_ARRAY_HEADER = struct.Struct("<IQ")


class GgufFile:
    """Its tensors are views of mapped memory, which lasts as long as they do."""

    def __init__(self, path: Path) -> None:
        self.path, self.parts = path, [path.with_name(name) for name in part_names(path.name)]
        self._readers = [*map(_read, self.parts)]
        self.metadata = Config(_Values(self._readers[0]), file=path.name)
        self.tensors: dict[str, ReaderTensor] = {}
        for tensor in (tensor for reader in self._readers for tensor in reader.tensors):
            if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ModelError(f"'{path}' holds the tensor {tensor.name!r} twice")
        count = self.metadata.count("split.count", 1, least=0) or 1
        if count != len(self.parts):
            raise ModelError(
                f"'{path}' is one of {count} parts: keep their names, such as NAME-00001-of-{count:05}.gguf"
            )
        if count > 1 and self.metadata.count("split.tensors.count") != len(self.tensors):
            raise ModelError(f"the parts of '{path}' do not hold the number of tensors that the first states")

    def section(self, name: str) -> Config:
        return Config(_Values(self._readers[0], f"{name}."), f"{name}.", self.path.name)

    def drop_pages(self) -> None:
        for reader in self._readers:
            assert isinstance(reader.data.base, mmap.mmap)
            drop_pages(reader.data.base)


def _read(path: Path) -> "_Reader":
    try:
        with path.open("rb") as file:
            if (start := file.read(len(MAGIC))) != MAGIC:
                reason = (
                    "it is a Git LFS pointer" if start == b"vers" else f"it does not start with {MAGIC!r}"
                )
                raise ModelError(f"'{path}' is not a GGUF file: {reason}")
        with np.errstate(all="raise"):
            reader = _Reader(path)
    except OSError as error:
        raise ModelError(f"cannot read '{path}': {error.strerror}") from None
    except (ValueError, LookupError, ArithmeticError, RecursionError, struct.error) as error:
        if unknown := re.search(r"(\d+)\)? is not a valid GGMLQuantizationType", str(error)):
            raise UnsupportedError(
                f"'{path}' has a tensor of type {unknown[1]}, which is not known"
            ) from None
        raise ModelError(f"'{path}' is truncated or damaged: {error}") from None
    if reader.endianess != GGUFEndian.LITTLE:
        raise UnsupportedError(f"'{path}' is big-endian, and only little-endian files are supported")
    end, last = reader.data_offset, None
    for tensor in sorted(reader.tensors, key=lambda tensor: tensor.data_offset):
        if tensor.data_offset < end or (tensor.data_offset - reader.data_offset) % int(reader.alignment):
            raise ModelError(f"'{path}' is damaged: {tensor.name!r} is misaligned, or overlaps {last!r}")
        end, last = tensor.data_offset + tensor.n_bytes, tensor.name
    return reader


class _Reader(GGUFReader):
    """The package's reader would run past the file's end, and takes ten seconds over a large vocabulary."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if (end := int(offset) + int(count) * np.dtype(dtype).itemsize) > len(self.data):
            raise ValueError(f"it has {len(self.data):,} bytes, and needs at least {end:,}")
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """An array of strings or numbers becomes one part."""
        if raw_type != GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        content, start = self.data.data, orig_offs + _ARRAY_HEADER.size
        number, count = _ARRAY_HEADER.unpack_from(content, orig_offs)
        if (kind := GGUFValueType(number)) == GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        if kind == GGUFValueType.STRING:
            end = start
            for _ in range(count):
                end += _LENGTH.size + _LENGTH.unpack_from(content, end)[0]
            part = self._get(start, np.uint8, end - start)
        else:
            part = self._get(start, self.gguf_scalar_to_np[kind], count)
        return _ARRAY_HEADER.size + part.nbytes, [part], [0], [GGUFValueType.ARRAY, kind]


class _Values(Mapping[str, Any]):
    """Those whose keys start with `prefix`, decoded as they are asked for."""

    def __init__(self, reader: _Reader, prefix: str = "") -> None:
        self._fields = {k.removeprefix(prefix): x for k, x in reader.fields.items() if k.startswith(prefix)}

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __getitem__(self, key: str) -> Any:
        field = self._fields[key]
        if field.types == [GGUFValueType.ARRAY, GGUFValueType.STRING]:
            return [*_strings(field.parts[-1].tobytes())]
        if field.types == [GGUFValueType.STRING]:
            return field.parts[-1].tobytes().decode(errors="replace")
        return field.contents() if len(field.types) <= 2 else None


def _strings(content: bytes) -> Iterator[str]:
    end = 0
    while end < len(content):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(content, end)[0]
        yield content[start:end].decode(errors="replace")
