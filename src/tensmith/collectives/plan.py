"""Plans: the steps of each rank of an algorithm, for one number of workers, and their JSON form."""

from __future__ import annotations

import hashlib
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tensmith.base.errors import InputError, TensmithError, UnsupportedError
from tensmith.base.files import atomic_write, checked_path
from tensmith.base.numbers import checked_count
from tensmith.collectives.kinds import kind_named

FORMAT, VERSION = "tensmith-collective-plan", 1
BUFFERS = ("input", "output", "scratch")
MAX_WORKERS = 1024
MAX_CHUNKS = 4096


class Chunk(NamedTuple):
    rank: int
    buffer: str
    position: int

    def __str__(self) -> str:
        return f"rank {self.rank}'s {self.buffer}[{self.position}]"


@dataclass(frozen=True)
class Move:
    """A copy of one source, or a reduction of several, from left to right."""

    target: Chunk
    sources: tuple[Chunk, ...]


@dataclass(frozen=True)
class Signal:
    peer: int


@dataclass(frozen=True)
class Wait:
    """The n-th wait for a peer ends with that peer's n-th signal to this rank."""

    peer: int


Step: TypeAlias = Move | Signal | Wait


@dataclass(frozen=True)
class Plan:
    """An algorithm written out for one number of workers. Each block of data is cut into `chunks` chunks."""

    name: str
    collective: str
    chunks: int
    steps: tuple[tuple[Step, ...], ...]

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise InputError(f"an algorithm's name must be a non-empty string, not {self.name!r}")
        kind_named(self.collective)
        object.__setattr__(self, "chunks", checked_count(self.chunks, "chunks", 1, MAX_CHUNKS))
        checked_count(self.workers, "workers", 1, MAX_WORKERS)

    @property
    def workers(self) -> int:
        return len(self.steps)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.to_json().encode()).hexdigest()

    def to_json(self) -> str:
        """One step a line, so that plans can be read and compared."""
        fields = {"format": FORMAT, "version": VERSION, "name": self.name, "collective": self.collective}
        head = json.dumps({**fields, "chunks": self.chunks})[:-1]
        ranks = (",\n  ".join(json.dumps(_record(step)) for step in steps) for steps in self.steps)
        return head + ', "ranks": [\n' + ",\n".join(f" [{rank}]" for rank in ranks) + "\n]}\n"

    @staticmethod
    def from_json(text: str | bytes) -> Plan:
        try:
            record = json.loads(text)
            if record["format"] != FORMAT:
                raise ValueError(f"its format is {record['format']!r}")
            if record["version"] != VERSION:
                raise UnsupportedError(
                    f"the plan has version {record['version']!r}, and this release reads version {VERSION}"
                )
            steps = tuple(tuple(map(_step, rank)) for rank in record["ranks"])
            return Plan(record["name"], record["collective"], record["chunks"], steps)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise InputError(f"this is not a plan of a collective: {reason}") from None

    def save(self, path: str | os.PathLike[str]) -> None:
        with atomic_write(checked_path(path)) as file:
            file.write(self.to_json().encode())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Plan:
        path = checked_path(path)
        try:
            return Plan.from_json(Path(path).read_bytes())
        except OSError as error:
            raise InputError(f"cannot read '{path}': {error.strerror}") from None
        except TensmithError as error:
            raise type(error)(f"'{path}': {error}") from None


def _record(step: Step) -> dict[str, Any]:
    if isinstance(step, Move):
        return {"op": "copy" if len(step.sources) == 1 else "reduce", "to": step.target, "from": step.sources}
    return {"op": "signal" if isinstance(step, Signal) else "wait", "peer": step.peer}


def _step(record: Any) -> Step:
    match record:
        case {"op": "copy", "to": target, "from": [source]}:
            return Move(_chunk(target), (_chunk(source),))
        case {"op": "reduce", "to": target, "from": [_, *_] as sources}:
            return Move(_chunk(target), tuple(map(_chunk, sources)))
        case {"op": "signal", "peer": peer} if type(peer) is int:
            return Signal(peer)
        case {"op": "wait", "peer": peer} if type(peer) is int:
            return Wait(peer)
    raise ValueError(f"{record!r:.100} is not a step")


def _chunk(record: Any) -> Chunk:
    match record:
        case [rank, buffer, position] if buffer in BUFFERS and type(rank) is type(position) is int:
            return Chunk(rank, buffer, position)
    raise ValueError(f"{record!r:.100} is not a chunk")
