"""The table of supported operators, which the files in `operators` fill."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from tensmith.ir.graph.node import Node

OLDEST_OPSET = 7
NEWEST_OPSET = 29  # every converter has been checked against its schemas up to this one

# Takes the `Call`, then the node's inputs with None for an omitted one. Gives the outputs in order.
Converter: TypeAlias = Callable[..., Node | Sequence[Node]]
C = TypeVar("C", bound=Converter)


@dataclass(frozen=True)
class Entry:
    convert: Converter
    family: str
    fixed: tuple[str, ...]  # the operands that must be known at compile time, as the newest schema names them
    refuses: str  # the valid forms that raise UnsupportedError, for the documentation


OPERATORS: dict[str, Entry] = {}


def converts(name: str, *, fixed: tuple[str, ...] = (), refuses: str = "") -> Callable[[C], C]:
    """Register the converter of an operator in ONNX's standard domain."""

    def register(convert: C) -> C:
        assert name not in OPERATORS, f"{name} is registered twice"
        OPERATORS[name] = Entry(convert, convert.__module__.rpartition(".")[2], fixed, refuses)
        return convert

    return register
