"""The instructions written so far, and the tables through which they tell the host what happened."""

from collections.abc import Mapping, Sequence

from tensmith.compiler.vm.assembler import Assembler
from tensmith.compiler.vm.program import Buffer
from tensmith.ir.expr.size import Size
from tensmith.ir.graph.node import Node
from tensmith.ir.loop.nodes import Function
from tensmith.runtime.manifest import CheckEntry, Manifest, Port


class Listing:
    def __init__(
        self, manifest: Manifest, kernels: Mapping[Function, int], weights: Mapping[Buffer, int]
    ) -> None:
        self.code, self.manifest = Assembler(), manifest
        self.kernels, self.weights = kernels, weights  # their offsets
        self.place = "a size of the model"  # what is being measured, should it overflow

    def add_check(self, message: str, registers: Sequence[int]) -> int:
        """The index of a new check, whose message is filled in from `registers`."""
        self.manifest.checks.append(CheckEntry(message, registers))
        return len(self.manifest.checks) - 1


def plain(size: Size) -> int | str:
    return size if isinstance(size, int) else str(size)


def port(name: str, tensor: Buffer | Node) -> Port:
    return Port(name=name, dtype=tensor.dtype.name, shape=[*map(plain, tensor.shape)])
