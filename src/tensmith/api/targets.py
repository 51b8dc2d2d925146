"""Finds the target that a user names, and the device that runs its code."""

from functools import partial

from tensmith.base.errors import UnsupportedError
from tensmith.base.host import host_target
from tensmith.base.target import ARM_TARGETS, LEVELS, X86_TARGETS, Target
from tensmith.runtime.cpu.device import CPU
from tensmith.runtime.device import Device
from tensmith.runtime.executable import Executable


def resolve_target(target: str | Target) -> Target:
    if isinstance(target, Target):
        return target
    if target == "host":
        return host_target()
    known = {each.name: each for each in (*X86_TARGETS, *ARM_TARGETS)}
    if not isinstance(target, str) or target not in known:
        from tensmith.backends import named_targets  # which a cache hit for such a CPU does without

        known |= named_targets()
    if not isinstance(target, str) or target not in known:
        raise UnsupportedError(f"unknown target {target!r}; choose from host, {', '.join(known)}")
    return known[target]


def _device_for(target: Target) -> Device:
    if target.architecture in LEVELS:  # which needs no back end, and so no compiler
        return CPU
    from tensmith.backends import device_for

    return device_for(target)


open_executable = partial(Executable, device_for=_device_for)
