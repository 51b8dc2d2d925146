"""Tells a GGUF file by its name or its start, and names its parts. This needs no package."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

SUFFIX, MAGIC = ".gguf", b"GGUF"
_MOST_SHOWN = 30
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.DOTALL | re.IGNORECASE)


def is_gguf(path: str | os.PathLike[str]) -> bool:
    """Ollama's files have no suffix."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return os.fspath(path).lower().endswith(SUFFIX) or file.read(len(MAGIC)) == MAGIC
    return False


def part_names(name: str) -> list[str]:
    if not (found := _PART.fullmatch(name)):
        return [name]
    stem, count, suffix = found.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)] or [name]


def choice_of(names: Iterable[str]) -> str:
    """For a message. It is empty if none of the names is a GGUF file's."""
    found = sorted({part_names(name)[0] for name in names if name.lower().endswith(SUFFIX)})
    return f"such as {', '.join(found[:_MOST_SHOWN])}" if found else ""
