"""A compiled function before assembly: buffers, and the kernel calls that fill them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from tensmith.base.dtypes import DType
from tensmith.ir.expr.size import Check, Size
from tensmith.ir.loop.nodes import Function


@dataclass(frozen=True, eq=False)
class Buffer:
    """Dense row-major memory. Each output and each temporary is written by exactly one call."""

    role: Literal["input", "output", "weight", "temporary"]
    name: str
    dtype: DType
    shape: tuple[Size, ...]
    # A weight's contents, or an optional input's default. Computed on demand, so one is held at a time.
    data: Callable[[], NDArray[Any]] | None = None


@dataclass(frozen=True, eq=False)
class Call:
    """One launch of `kernel(context, arguments, begin, end)` over the range from 0 to `tasks`."""

    name: str
    kernel: Function  # calls that run the same code share this object
    buffers: tuple[Buffer, ...]  # the first arguments, as addresses; the last one is written
    sizes: tuple[Size, ...]  # the remaining arguments
    tasks: Size
    scratch_bytes: Size  # for each thread
    flops: Size
    bytes: Size
    nodes: tuple[str, ...]  # the source model's names for what this call computes
    failures: tuple[str, ...]  # the message for each error code from 1, with `{value}` and `{limit}` in it


@dataclass(frozen=True)
class Program:
    """Each size of an input is an integer or a lone symbol, and those are all the symbols there are."""

    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    calls: tuple[Call, ...]
    checks: tuple[Check, ...]  # must hold before any call runs
