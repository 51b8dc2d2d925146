"""The back ends. Each is a folder here, whose `targets.py` lists `TARGETS` and `backend.py` has `BACKEND`."""

import importlib
from collections.abc import Iterator
from pathlib import Path

from tensmith.base.errors import UnsupportedError
from tensmith.base.target import Target
from tensmith.compiler.backend import Backend


def named_targets() -> dict[str, Target]:
    return {target.name: target for _, target in _targets()}


def backend_for(target: Target) -> Backend:
    for package, known in _targets():
        if known.architecture == target.architecture:
            backend: Backend = importlib.import_module(f"{package}.backend").BACKEND(target)
            return backend
    choices = ", ".join(dict.fromkeys(known.architecture for _, known in _targets()))
    raise UnsupportedError(f"unknown architecture {target.architecture!r}; choose from {choices}")


def _targets() -> Iterator[tuple[str, Target]]:
    for file in sorted(Path(__file__).parent.glob("*/targets.py")):
        package = f"{__name__}.{file.parent.name}"
        yield from ((package, target) for target in importlib.import_module(f"{package}.targets").TARGETS)
