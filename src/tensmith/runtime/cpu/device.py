"""Puts an artifact's code in memory, if this CPU can run it."""

import ctypes
from collections.abc import Callable
from contextlib import ExitStack

from tensmith.base.errors import UnsupportedError
from tensmith.base.host import host_features, host_level
from tensmith.base.os import map_code
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.cpu.pool import POOL

_VM_TYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)  # releases the GIL
_BRIEF_VM_TYPE = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)  # keeps it


class LoadedCode:
    """The VM and the kernels, and a hold on the pool. `stack` owns them."""

    def __init__(self, artifact: Artifact, stack: ExitStack) -> None:
        _require_runnable(artifact)
        manifest = artifact.manifest
        self.pool = POOL.attach(artifact.section("pool"), manifest["pool_entries"])
        stack.callback(POOL.detach)
        image = map_code(artifact.section("image"))
        stack.callback(image.close)
        self.address = image.address
        self.scratchpad = 0, 0  # its address and each thread's share, on a device that lends one
        self.vm: Callable[[int, int], int] = _VM_TYPE(image.address + manifest["vm_entry"])
        self.brief_vm: Callable[[int, int], int] = _BRIEF_VM_TYPE(image.address + manifest["vm_entry"])


def _require_runnable(artifact: Artifact) -> None:
    target, host = artifact.manifest["target"], host_level()
    features = host_features()
    if target["architecture"] != host.architecture:
        problem = f"this CPU is {host.architecture}"
    elif missing := [feature for feature in target["features"] if feature not in features]:
        problem = f"this CPU lacks {', '.join(missing)}"
    else:
        return
    raise UnsupportedError(
        f"{artifact.name} was compiled for {target['name']}, but {problem}; "
        f"to run it here, compile the model for the target '{host.name}'"
    )
