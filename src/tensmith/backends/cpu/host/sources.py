"""Lays out the host's sources in a folder, with the parts that are generated."""

import re
from collections.abc import Iterable, Mapping
from enum import IntEnum
from importlib import resources
from pathlib import Path

from msgspec.structs import asdict

from tensmith.backends.cpu.isa.base import InstructionSet
from tensmith.runtime import abi
from tensmith.runtime.manifest import PoolEntries

C_OPTIONS = ("-O2", "-g0", "-std=gnu11", "-fvisibility=hidden", "-pthread")

_RECORDS = (
    abi.Context,
    abi.Failure,
    abi.Register,
    abi.Status,
    abi.Kind,
    abi.Value,
    abi.Log,
    abi.Pool,
    abi.Seat,
)
_CONSTANTS = (
    *("SLOT_BYTES", "CONTEXT_SLOTS", "SWEEP_POSITION", "IMMORTAL"),
    *("POOL_HEADER_SLOTS", "SEAT_SLOTS", "MAX_THREADS"),
)
_CODE_ALIGNMENT = 4096  # images are linked to start at a page


def fixed_sources() -> dict[str, str]:
    files = resources.files(__package__).joinpath("c").iterdir()
    return {file.name: file.read_text() for file in sorted(files, key=lambda file: file.name)}


def c_string(text: str) -> str:
    """A literal in which all but the plainest characters are escaped, so that any text stays text."""
    data = text.encode(errors="backslashreplace")
    return '"' + re.sub(rb"[^\w ,.:()'%-]", lambda match: b"\\%03o" % match[0][0], data).decode() + '"'


def feature_list(features: Iterable[str]) -> str:
    return "".join(f"{feature}\0" for feature in features)


def macros(values: Mapping[str, object]) -> str:
    return "".join(f"#define {name} {value}\n" for name, value in values.items())


def enum_macros(record: type[IntEnum]) -> str:
    return macros({f"{record.__name__.upper()}_{member.name}": member.value for member in record})


def abi_macros() -> str:
    constants = {name: getattr(abi, name) for name in _CONSTANTS}
    lengths = {"FAILURE_COUNT": len(abi.Failure), "LOG_COUNT": len(abi.Log)}
    return "".join(map(enum_macros, _RECORDS)) + macros(constants | lengths)


def write_sources(
    folder: Path,
    isa: InstructionSet,
    prefix: str,
    pool_entries: PoolEntries,
    embedded: Mapping[str, bytes | memoryview],
    definitions: str,
) -> None:
    """`embedded.s` gives each of `embedded` a symbol with `prefix`. Each "image" is code."""
    for name, text in (fixed_sources() | {"isa.h": isa.c_source}).items():
        (folder / name).write_text(text)
    own = {f"POOL_{role.upper()}": offset for role, offset in asdict(pool_entries).items()}
    (folder / "abi.h").write_text(
        abi_macros() + macros(own | {"SYMBOL_PREFIX": c_string(prefix)}) + definitions
    )
    lines = ['.section .note.GNU-stack,"",%progbits']
    for name, data in embedded.items():
        (folder / f"{name}.bin").write_bytes(data)
        is_code, symbol = name.endswith("image"), prefix + name
        lines += [
            ".text" if is_code else ".section .rodata",
            f".balign {_CODE_ALIGNMENT if is_code else abi.ALIGNMENT}",
            *(f".globl {symbol}", f".hidden {symbol}", f"{symbol}:", f'.incbin "{name}.bin"'),
        ]
    (folder / "embedded.s").write_text("\n".join(lines) + "\n")
