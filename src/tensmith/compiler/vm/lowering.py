"""Lowers an artifact's contents to VM instructions, and describes them for the host."""

from collections.abc import Mapping
from typing import Any

from tensmith.base.errors import UnsupportedError
from tensmith.compiler.vm.assembler import Assembler
from tensmith.compiler.vm.instructions import Opcode
from tensmith.compiler.vm.listing import Listing, describe_tensor
from tensmith.compiler.vm.procedures import write_procedures
from tensmith.compiler.vm.program import Buffer, Contents, Program
from tensmith.compiler.vm.regions import RegionWriter
from tensmith.ir.expr.size import atom_of
from tensmith.ir.loop.nodes import Function
from tensmith.runtime.abi import Status


def lower(
    contents: Contents, kernels: Mapping[Function, int], weights: Mapping[Buffer, int]
) -> tuple[Assembler, dict[str, Any]]:
    """The instructions, and their part of the manifest, given the offsets of kernels and weights."""
    listing = Listing(kernels, weights)
    try:
        functions = write_procedures(listing, contents.procedures) if contents.procedures else {}
        for name, program in contents.straight.items():
            functions[name] = functions.get(name, {}) | _write_straight(listing, program)
    except OverflowError as error:
        raise UnsupportedError(f"{listing.place} is too large: {error}") from None
    if contents.donated:
        for entry in functions["main"]["inputs"]:
            entry["donated"] = entry["name"] in contents.donated
    return listing.code, {"functions": functions, **listing.manifest()}


def _write_straight(listing: Listing, program: Program) -> dict[str, Any]:
    """A function whose sizes and buffers the host supplies.

    The prologue settles everything that depends on sizes alone, and yields for memory. The body is only
    calls, so a run whose input shapes repeat can start there.
    """
    code, writer = listing.code, RegionWriter(listing, program)
    entry = len(code.words)
    for size in (size for buffer in program.inputs for size in buffer.shape if not isinstance(size, int)):
        if atom_of(size) not in code.symbols:
            code.symbols[atom_of(size)] = code.register()
    writer.write_prologue()
    code.emit(Opcode.YIELD, Status.NEEDS_MEMORY, writer.index)
    writer.write_calls()
    code.emit(Opcode.YIELD, Status.DONE, 0)
    return {
        "inputs": [describe_tensor(each) | {"default": listing.weights.get(each)} for each in program.inputs],
        "outputs": [*map(describe_tensor, program.outputs)],
        "straight": {
            "entry": entry,
            "region": writer.index,
            "input_registers": [writer.address_register(buffer) for buffer in program.inputs],
            "output_registers": [writer.address_register(buffer) for buffer in program.outputs],
            "reusable": [*program.reusable.items()],
        },
    }
