"""The devices that tests run on: this machine behind a shell, and three that QEMU emulates."""

import importlib.util
import shutil
from contextlib import contextmanager

import pytest

from tensmith import remote
from tests.remote.lab import TOKEN
from tests.system import require

EMULATORS = {
    "aarch64": "qemu-aarch64 -cpu cortex-a72",
    "riscv64": "qemu-riscv64 -cpu rv64,v=true,vlen=128,vext_spec=v1.0",
    "hexagon": "qemu-hexagon",
}
EMULATED = [pytest.param(target, marks=pytest.mark.cross) for target in EMULATORS]


def require_emulator(command):
    require(importlib.util.find_spec("ziglang"), "the cross extra is not installed")
    require(shutil.which(command.split()[0]), "qemu-user is not installed")


@contextmanager
def system_compiler():
    """zig's first link would take longer than all the quick tests."""
    require(shutil.which("cc"), "there is no C compiler")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSMITH_CC", "cc")
        yield


@contextmanager
def served(target, runner=None, **options):
    """A tracker, and behind it a server with the key "board". Gives a function that borrows the device."""
    if target == "host":
        runner, tools = runner or "sh -c {script}", system_compiler()  # as `ssh` would start it
    else:
        runner, tools = runner or EMULATORS[target], pytest.MonkeyPatch.context()
        require_emulator(runner)
    with (
        tools,
        remote.Tracker(port=0, token=TOKEN) as tracker,
        remote.Server(
            port=0,
            token=TOKEN,
            tracker=tracker.address,
            key="board",
            runner=runner,
            target=target,
            threads=2,
            **options,
        ),
    ):
        yield lambda: remote.request(tracker.address, "board", token=TOKEN, timeout=60)
