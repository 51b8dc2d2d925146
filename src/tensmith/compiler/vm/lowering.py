"""Lowers an artifact's contents to VM instructions, and describes them for the host."""

from msgspec.structs import replace

from tensmith.base.errors import UnsupportedError
from tensmith.compiler.vm.instructions import Opcode
from tensmith.compiler.vm.listing import Listing, port
from tensmith.compiler.vm.procedures import write_procedures
from tensmith.compiler.vm.program import Contents, Program
from tensmith.compiler.vm.regions import RegionWriter
from tensmith.ir.expr.size import atom_of
from tensmith.runtime.abi import Status
from tensmith.runtime.manifest import FunctionEntry, StraightEntry


def lower(contents: Contents, listing: Listing) -> None:
    try:
        functions = write_procedures(listing, contents.procedures) if contents.procedures else {}
        for name, program in contents.straight.items():
            _write_straight(listing, program, functions.setdefault(name, FunctionEntry()))
    except OverflowError as error:
        raise UnsupportedError(f"{listing.place} is too large: {error}") from None
    if contents.donated:
        for entry in functions["main"].inputs or ():
            entry.donated = entry.name in contents.donated
    listing.manifest.functions = functions


def _write_straight(listing: Listing, program: Program, function: FunctionEntry) -> None:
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
    function.inputs = [replace(port(x.name, x), default=listing.weights.get(x)) for x in program.inputs]
    function.outputs = [port(buffer.name, buffer) for buffer in program.outputs]
    inputs, outputs = ([*map(writer.address_register, side)] for side in (program.inputs, program.outputs))
    function.straight = StraightEntry(entry, writer.index, inputs, outputs, [*program.reusable.items()])
