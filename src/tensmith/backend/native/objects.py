"""The VM loop and the pool as objects, compiled once in a process."""

from functools import cache

from tensmith.backend.codegen.workers import compile_functions
from tensmith.backend.native.pool import pool_functions
from tensmith.backend.native.tracing import timer_function
from tensmith.backend.native.vm import vm_function
from tensmith.base.target import LEVELS


@cache
def vm_objects(architecture: str, procedures: bool) -> tuple[bytes, ...]:
    return tuple(compile_functions([vm_function(procedures), timer_function()], LEVELS[architecture]))


@cache
def pool_objects(architecture: str) -> tuple[bytes, ...]:
    """Built for the architecture's lowest level, since one artifact's pool serves all the others."""
    return tuple(compile_functions(pool_functions(), LEVELS[architecture]))
