"""How a program's values look in Python, whichever way it is run: arrays, tuples and closures."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from numpy.typing import NDArray

from tensmith.base.errors import InputError

Value: TypeAlias = "NDArray[Any] | tuple[Value, ...] | Closure"
StackFrame: TypeAlias = "tuple[str, dict[str, Value]]"  # a function's name, and its variables

MAX_CALL_DEPTH = 100_000


@dataclass(frozen=True, eq=False)
class Closure:
    """One of a module's functions, with the values and sizes that it captured."""

    function: str
    captures: tuple[Value, ...] = ()
    sizes: tuple[int, ...] = ()


def too_deep(function: str) -> InputError:
    return InputError(f"runaway recursion: calling '{function}' would exceed {MAX_CALL_DEPTH:,} nested calls")
