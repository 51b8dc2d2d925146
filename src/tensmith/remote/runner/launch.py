"""Turns a server's `runner` into the command that starts the runner."""

import shlex
import shutil
from functools import partial
from pathlib import Path

from tensmith.api.cache import Cache
from tensmith.backends.cpu.host.runner import build_runner, runner_key
from tensmith.base.errors import InputError

_PATH, _SCRIPT = "{runner}", "{script}"
_REMOTE_SHELLS = ("ssh", "adb")
# The file loses its name before it runs, so the device keeps nothing however the session ends.
_BOOTSTRAP = (
    'f=$(mktemp) || exit; exec 3<"$f" 4>"$f"; rm "$f"; head -c {size} >&4 && exec 4>&- && '
    "chmod 700 /proc/self/fd/3 && exec /proc/self/fd/3"
)


def command_words(runner: str) -> list[str]:
    """The command, with a placeholder for either the runner's path or a script that receives it."""
    try:
        words = shlex.split(runner)
    except ValueError as error:
        raise InputError(f"runner {runner!r} is not a command line: {error}") from None
    if not words:
        raise InputError("runner is empty: give a command, such as 'qemu-aarch64' or 'ssh board'")
    if words[0] != _PATH:
        if (program := shutil.which(words[0])) is None:
            raise InputError(f"the runner's command '{words[0]}' is not installed, or not on the PATH")
        words[0] = str(Path(program).absolute())  # a session has a folder of its own
    if _SCRIPT in words or any(_PATH in word for word in words):
        return words
    return [*words, _SCRIPT if Path(words[0]).name in _REMOTE_SHELLS else _PATH]


def command_and_input(runner: str, program: Path) -> tuple[list[str], bytes]:
    """What to run, and what it must first be sent."""
    words = command_words(runner)
    script = _BOOTSTRAP.format(size=program.stat().st_size)
    command = [script if word == _SCRIPT else word.replace(_PATH, str(program)) for word in words]
    return command, program.read_bytes() if _SCRIPT in words else b""


def runner_program(architecture: str) -> bytes:
    return Cache().code(runner_key(architecture), partial(build_runner, architecture))
