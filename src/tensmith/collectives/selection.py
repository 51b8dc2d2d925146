"""Requests, and selectors that choose an algorithm for one by its size."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TypeAlias

from tensmith.base.errors import InputError, UnsupportedError
from tensmith.base.files import atomic_write, checked_path
from tensmith.collectives.algorithm import Algorithm

FORMAT, VERSION = "tensmith-collective-selector", 1

_ONE_SHOT_BYTES = 16 * 1024  # of all the workers' data together, since each of them reads it all


@dataclass(frozen=True)
class Request:
    collective: str
    bytes: int  # of one block: what one worker contributes to one worker's result
    dtype: str
    workers: int  # on this host
    hosts: int = 1
    op: str | None = None


Selector: TypeAlias = Callable[[Mapping[str, Algorithm], Request], Algorithm | str | None]


def default_choice(request: Request) -> str:
    """Both choices for allreduce reduce in rank order, so a result does not depend on the message's size."""
    if request.collective != "allreduce":
        return "direct"
    return "one_shot" if request.bytes * request.workers <= _ONE_SHOT_BYTES else "reduce_scatter_allgather"


@dataclass(frozen=True)
class Crossover:
    """From `bytes` upward, `algorithm` was the fastest."""

    collective: str
    workers: int
    bytes: int
    algorithm: str


@dataclass(frozen=True)
class TunedSelector:
    """Chooses by measured crossover sizes, and declines what was not measured."""

    crossovers: tuple[Crossover, ...]

    def __call__(self, algorithms: Mapping[str, Algorithm], request: Request) -> Algorithm | None:
        passed = [
            row
            for row in self.crossovers
            if (row.collective, row.workers) == (request.collective, request.workers)
            and row.bytes <= request.bytes
        ]
        return algorithms.get(max(passed, key=lambda row: row.bytes).algorithm) if passed else None

    def to_json(self) -> str:
        rows = [asdict(row) for row in self.crossovers]
        return json.dumps({"format": FORMAT, "version": VERSION, "crossovers": rows}, indent=1) + "\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        with atomic_write(checked_path(path)) as file:
            file.write(self.to_json().encode())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> TunedSelector:
        name = checked_path(path)
        try:
            record = json.loads(Path(path).read_bytes())
            if record["format"] != FORMAT:
                raise ValueError(record["format"])
            if record["version"] != VERSION:
                raise UnsupportedError(
                    f"'{name}' has version {record['version']!r}, and this release reads version {VERSION}"
                )
            rows = tuple(Crossover(**row) for row in record["crossovers"])
            if any([*map(type, vars(row).values())] != [str, int, int, str] for row in rows):
                raise ValueError(rows)
        except OSError as error:
            raise InputError(f"cannot read '{name}': {error.strerror}") from None
        except (ValueError, TypeError, KeyError, RecursionError):
            raise InputError(f"'{name}' is not a selector that `tensmith tune --collectives` wrote") from None
        return TunedSelector(rows)
