"""The back ends: each a folder here, with `TARGETS` in `targets.py` and `BACKEND` in `backend.py`."""

from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import cast

from tensmith.base.errors import UnsupportedError
from tensmith.base.target import Target
from tensmith.compiler.backend import Backend
from tensmith.runtime.cpu.device import CPU
from tensmith.runtime.device import Device


def named_targets() -> dict[str, Target]:
    return {target.name: target for _, target in _targets()}


def backend_for(target: Target) -> Backend:
    return cast(Backend, import_module(f"{_package(target)}.backend").BACKEND(target))


def device_for(target: Target) -> Device:
    """`targets.py` has a `device` if its code needs one of its own."""
    return getattr(import_module(f"{_package(target)}.targets"), "device", lambda _: CPU)(target)


def _package(target: Target) -> str:
    packages = {known.architecture: package for package, known in _targets()}
    if (name := target.architecture) not in packages:
        raise UnsupportedError(f"unknown architecture {name!r}; choose from {', '.join(packages)}")
    return packages[name]


def _targets() -> Iterator[tuple[str, Target]]:
    for file in sorted(file for folder in __path__ for file in Path(folder).glob("*/targets.py")):
        package = f"{__name__}.{file.parent.name}"
        yield from ((package, target) for target in import_module(f"{package}.targets").TARGETS)
