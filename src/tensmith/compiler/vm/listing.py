"""The instructions written so far, and the tables through which they tell the host what happened."""

from collections.abc import Mapping, Sequence
from typing import Any

from tensmith.compiler.vm.assembler import Assembler
from tensmith.compiler.vm.program import Buffer
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import Node
from tensmith.ir.loop.nodes import Function

Entry = dict[str, Any]


class Listing:
    def __init__(self, kernels: Mapping[Function, int], weights: Mapping[Buffer, int]) -> None:
        self.code = Assembler()
        self.kernels, self.weights = kernels, weights  # their offsets
        self.place = "a size of the model"  # what is being measured, should it overflow
        self.max_arguments = 0
        self.regions: list[Entry] = []
        self.calls: list[Entry] = []
        self.sites: list[Entry] = []
        self.host_functions: dict[str, int] = {}
        self._checks: list[Entry] = []

    def add_check(self, message: str, registers: Sequence[int]) -> int:
        """The index of a new check, whose message is filled in from `registers`."""
        self._checks.append({"message": message, "values": registers})
        return len(self._checks) - 1

    def manifest(self) -> Entry:
        return {
            "regions": self.regions,
            "calls": self.calls,
            "checks": self._checks,
            "sites": self.sites,
            "host_functions": list(self.host_functions),
            "max_arguments": self.max_arguments,
        }


def plain(size: Size) -> int | str:
    return size if isinstance(size, int) else str(size)


def describe_tensor(tensor: Buffer | Node) -> Entry:
    return {"name": tensor.name, "dtype": tensor.dtype.name, "shape": [*map(plain, tensor.shape)]}
