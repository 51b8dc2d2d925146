"""Builds the runner, a static program that holds models on a device with no Python."""

import hashlib
import inspect
import tempfile
from enum import IntEnum, auto
from pathlib import Path

from tensmith.backends.cpu.host import sources
from tensmith.backends.cpu.isa import baseline
from tensmith.backends.cpu.link.toolchain import run_tool
from tensmith.backends.cpu.vm import pool
from tensmith.backends.cpu.vm.objects import pool_image

GREETING = "tensmith runner\r\n\n"  # a terminal on the way would change it
COMMAND_WORDS = 7  # the command and its operands, each of 64 bits


class Command(IntEnum):
    """Each comment gives the operands, and after a colon the number that comes back, if one does."""

    CHECK = auto()  # length of the list of features that follows, bytes in a vector: 0
    START_WORKERS = auto()  # threads, or 0 for one a core: how many there are
    STOP_WORKERS = auto()  # : 0
    ALLOCATE = auto()  # bytes: address
    FREE = auto()  # address
    WRITE = auto()  # address, number of the bytes that follow
    READ = auto()  # address, number of bytes, which come back bare
    COPY = auto()  # destination, source, bytes
    FILL = auto()  # address, byte, count
    MAP_CODE = auto()  # address, bytes: address of an executable copy
    UNMAP_CODE = auto()  # address, bytes
    OPEN = auto()  # address of a `Code` record, threads: model
    CLOSE = auto()  # model
    REGISTERS = auto()  # model: address
    FAILURE = auto()  # model: address
    LOG = auto()  # model: address
    PREPARE = auto()  # model, position of a prologue: status
    RUN = auto()  # model, position, frame or 0, count, timer or 0, address for three words a run: status
    SWEEP = auto()  # model


def runner_key(architecture: str) -> str:
    """A hash of all that goes into the runner."""
    parts = (
        sources.fixed_sources(),
        baseline(architecture).c_source,
        sources.abi_macros(),
        _definitions(),
        inspect.getsource(pool),
    )
    return hashlib.sha256(repr((architecture, parts, _command(architecture))).encode()).hexdigest()


def build_runner(architecture: str) -> bytes:
    command, (image, entries) = _command(architecture), pool_image(architecture)
    with tempfile.TemporaryDirectory(prefix="tensmith-") as name:
        folder = Path(name)
        sources.write_sources(
            folder, baseline(architecture), "tensmith_", entries, {"pool_image": image}, _definitions()
        )
        run_tool(command, folder)
        return (folder / "runner").read_bytes()


def _command(architecture: str) -> list[str]:
    compiler = baseline(architecture).toolchain.c_compiler(standalone=True)
    return [*compiler, *sources.C_OPTIONS, "-static", "-s", "runner.c", "embedded.s", "-o", "runner"]


def _definitions() -> str:
    return sources.enum_macros(Command) + sources.macros(
        {"GREETING": sources.c_string(GREETING), "COMMAND_WORDS": COMMAND_WORDS}
    )
