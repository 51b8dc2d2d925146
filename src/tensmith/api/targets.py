"""Finds the target that a user names."""

from tensmith.base.errors import UnsupportedError
from tensmith.base.host import host_target
from tensmith.base.target import ARM_TARGETS, X86_TARGETS, Target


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
