"""Instruction sets. Each file here but `base.py` holds all that belongs to one, and names its class `ISA`."""

import importlib
import pkgutil
from functools import cache

from tensmith.backends.cpu.isa.base import InstructionSet
from tensmith.base.errors import UnsupportedError
from tensmith.base.target import Target


@cache
def instruction_sets() -> dict[str, type[InstructionSet]]:
    """By the name of the architecture."""
    names = (module.name for module in pkgutil.iter_modules(__path__) if module.name != "base")
    found = (importlib.import_module(f"{__name__}.{name}").ISA for name in names)
    return {isa.targets[0].architecture: isa for isa in found}


def isa_of(target: Target) -> InstructionSet:
    return _named(target.architecture)(target)


def baseline(architecture: str) -> InstructionSet:
    """For code that must run on every CPU of the architecture."""
    return isa_of(_named(architecture).targets[0])


def _named(architecture: str) -> type[InstructionSet]:
    if architecture not in instruction_sets():
        raise UnsupportedError(f"this needs a CPU, and {architecture!r} is not the architecture of one")
    return instruction_sets()[architecture]
