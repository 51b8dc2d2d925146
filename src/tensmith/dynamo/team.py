"""Lends PyTorch's OpenMP threads to compiled regions, so that the process has one set of workers."""

import ctypes
import hashlib
import json
import os
import sys
import weakref
from functools import cache

import numpy as np
import torch

from tensmith.api.cache import Cache
from tensmith.api.digests import digest_compiler
from tensmith.backends import backend_for
from tensmith.backends.cpu.vm.openmp import Team, openmp_functions
from tensmith.base.host import host_target
from tensmith.base.os import map_code
from tensmith.runtime.abi import Register
from tensmith.runtime.device import Vm
from tensmith.runtime.memory import address_of

_ENTRIES = {
    Team.PARALLEL: "GOMP_parallel",  # which Intel's and LLVM's runtimes have too
    Team.THREAD_NUMBER: "omp_get_thread_num",
    Team.MAX_THREADS: "omp_get_max_threads",
}
_TEAMS: "weakref.WeakSet[OpenMpTeam]" = weakref.WeakSet()


class OpenMpTeam:
    """For one loaded artifact, on a PyTorch for which `openmp_entries` finds some."""

    def __init__(self) -> None:
        offsets, code = _launcher()
        self._code, self._record = map_code(code), np.zeros(len(Team), np.int64)
        self._launch, self._record[Team.WORK] = (self._code.address + offsets[x] for x in ("launch", "work"))
        for slot, address in openmp_entries().items():
            self._record[slot] = address
        _TEAMS.add(self)

    def serve(self, vm: Vm) -> None:
        registers = vm.registers
        self._record[[Team.POOL, Team.POOL_LAUNCH]] = registers[Register.POOL], registers[Register.LAUNCH]
        registers[Register.POOL], registers[Register.LAUNCH] = address_of(self._record), self._launch

    def disband(self) -> None:
        """Launch on Tensmith's own pool from now on."""
        self._record[Team.PARALLEL] = 0

    def close(self) -> None:
        self._code.close()


@cache
def openmp_entries() -> dict[Team, int]:
    """The addresses of its functions in the runtime that PyTorch is linked to, if there is one."""
    if sys.platform != "linux" or not torch.backends.openmp.is_available():
        return {}
    try:
        library = ctypes.CDLL(torch._C.__file__)
        return {
            slot: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for slot, name in _ENTRIES.items()
        }
    except (OSError, AttributeError):
        return {}


@cache
def _launcher() -> tuple[dict[str, int], bytes]:
    def build() -> bytes:
        image = backend_for(host_target()).image(openmp_functions())
        return json.dumps(image.symbols).encode() + b"\n" + image.code

    key = hashlib.sha256(ascii(("openmp", host_target(), digest_compiler())).encode()).hexdigest()
    offsets, _, code = Cache().code(key, build).partition(b"\n")
    return json.loads(offsets), code


def _after_fork() -> None:
    """In a child, libgomp would wait for ever for its parent's threads."""
    openmp_entries().clear()
    for team in _TEAMS:
        team.disband()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
