"""Tuning records: one JSON object a line, for each set of choices that was measured for a kernel."""

import json
import os
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass

from tensmith.base.errors import InputError
from tensmith.base.files import atomic_write
from tensmith.base.target import Target

FORMAT = 1


@dataclass(frozen=True)
class Record:
    cpu: str
    kernel: str  # a digest of what it computes
    name: str
    choices: dict[str, str]
    ratio: float | None  # its time over the default's; None if it crashed or gave a wrong answer
    kept: bool  # it beat the default beyond noise


def cpu_of(target: Target) -> str:
    return f"{target.name}, {target.tune}, {target.l2_bytes // 1024} KiB L2"


def read_records(path: str | os.PathLike[str], target: Target) -> tuple[list[Record], list[bytes]]:
    """The records for `target`, and the lines that were skipped with a warning."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"tuning must be the path of a file of records, not of type {type(path).__name__}")
    try:
        with open(path, "rb") as file:
            lines = file.read().removeprefix(b"\xef\xbb\xbf").splitlines()
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"cannot read the tuning records '{os.fsdecode(path)}': {reason}") from None
    records, skipped, reasons = [], [], dict[str, list[int]]()
    for number, line in enumerate(lines, 1):
        if line.strip():
            record = _parse(line, cpu_of(target))
            if isinstance(record, Record):
                records.append(record)
            else:
                skipped.append(line)
                reasons.setdefault(record, []).append(number)
    for reason, numbers in reasons.items():
        more = f" and {len(numbers) - 1} more" if len(numbers) > 1 else ""
        warnings.warn(f"'{os.fsdecode(path)}': skipped line {numbers[0]}{more}: {reason}", stacklevel=2)
    return records, skipped


def _parse(line: bytes, cpu: str) -> Record | str:
    """A record, or the reason to skip the line."""
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return "it is damaged"
    match fields:
        case {"format": int(version)} if version > FORMAT:
            return f"its format is {version}, and this release reads up to {FORMAT}"
        case {
            "format": 1,
            "cpu": str(own),
            "kernel": str(kernel),
            "name": str(name),
            "choices": dict(choices),
            "ratio": int() | float() | None as ratio,
            "kept": bool(kept),
        } if all(isinstance(option, str) for option in choices.values()):
            if own != cpu:
                return f"it was measured on another CPU ({own!r}, where the target is {cpu!r})"
            return Record(own, kernel, name, choices, ratio, kept and ratio is not None)
    return "it is not a tuning record"


def write_records(path: str | os.PathLike[str], records: Iterable[Record], others: Iterable[bytes]) -> None:
    """Replace the file in one step, keeping the `others` lines, which may be for other CPUs."""
    lines = [*others, *(json.dumps({"format": FORMAT, **asdict(record)}).encode() for record in records)]
    with atomic_write(path) as file:
        file.write(b"".join(line + b"\n" for line in lines))


def best_records(records: Iterable[Record]) -> dict[str, Record]:
    """For each kernel, the fastest record that was kept."""
    kept = sorted((record for record in records if record.kept), key=lambda record: -(record.ratio or 0))
    return dict(sorted({record.kernel: record for record in kept}.items()))
