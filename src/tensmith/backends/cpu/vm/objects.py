"""The VM loop and the pool as objects, compiled once in a process."""

from functools import cache

from tensmith.backends.cpu.isa import baseline
from tensmith.backends.cpu.vm.loop import vm_function
from tensmith.backends.cpu.vm.pool import POOL_NAMES, pool_functions
from tensmith.backends.cpu.vm.tracing import timer_function
from tensmith.backends.llvm.workers import compile_functions
from tensmith.runtime.manifest import PoolEntries


@cache
def vm_objects(architecture: str, procedures: bool) -> tuple[bytes, ...]:
    return tuple(compile_functions([vm_function(procedures), timer_function()], baseline(architecture)))


@cache
def pool_objects(architecture: str) -> tuple[bytes, ...]:
    """Built for the architecture's lowest level, since one artifact's pool serves all the others."""
    return tuple(compile_functions(pool_functions(), baseline(architecture)))


def pool_image(architecture: str) -> tuple[bytes, PoolEntries]:
    image = baseline(architecture).link(pool_objects(architecture))
    return image.code, PoolEntries(**{role: image.symbols[name] for role, name in POOL_NAMES.items()})
