"""Lowers a `Program` to VM instructions, and describes them for the host.

The prologue settles everything that depends on sizes alone, and yields for memory. The body is only calls,
so a run whose input shapes repeat can start there.
"""

from collections.abc import Mapping
from typing import Any

from tensmith.backend.native.vm import Opcode
from tensmith.base.errors import UnsupportedError
from tensmith.compiler.vm.arena import plan_arena
from tensmith.compiler.vm.assembler import Assembler
from tensmith.compiler.vm.program import Buffer, Call, Program
from tensmith.ir.expr.size import Size, atom_of
from tensmith.runtime.abi import ALIGNMENT, Frame, Status

# A thread is worth its dispatch for about two microseconds of work. That is the time to move this many
# bytes, and a core does about `_FLOPS_PER_BYTE` operations while it moves one.
_BYTES_PER_THREAD = 32 * 1024
_FLOPS_PER_BYTE = 4


def lower(
    program: Program, kernels: Mapping[str, int], weights: Mapping[Buffer, int]
) -> tuple[Assembler, dict[str, Any]]:
    """The instructions, and their part of the manifest, given the offsets of kernels and weights."""
    lowering = _Lowering(weights)
    try:
        return lowering.code, lowering.lower(program, kernels)
    except OverflowError as error:
        raise UnsupportedError(f"{lowering.place} is too large: {error}") from None


class _Lowering:
    def __init__(self, weights: Mapping[Buffer, int]) -> None:
        self.code = code = Assembler()
        self.place = "a size of the model"  # what is being measured, should it overflow
        self._weights = weights
        self._zero = code.constant(0)
        # Each buffer's address, as a pair of registers to add.
        self._addresses: dict[Buffer, tuple[int, int]] = {
            buffer: (Frame.WEIGHTS, code.constant(offset)) for buffer, offset in weights.items()
        }

    def lower(self, program: Program, kernels: Mapping[str, int]) -> dict[str, Any]:
        code = self.code
        manifest: dict[str, Any] = {"inputs": [self._input(buffer) for buffer in program.inputs]}
        manifest["symbols"] = {str(atom): register for atom, register in code.symbols.items()}
        manifest["checks"] = []
        for index, check in enumerate(program.checks):
            manifest["checks"].append({"message": check.message, "values": [*map(code.size, check.values)]})
            code.require(code.size(check.margin), index)
        manifest["outputs"] = [self._output(buffer) for buffer in program.outputs]
        manifest["temporaries"], manifest["arena_register"] = self._arena(program)
        operands = [self._operands(call) for call in program.calls]
        manifest["calls"] = [_describe_call(call) | self._figures(call) for call in program.calls]
        scratch = dict.fromkeys(code.size(call.scratch_bytes) for call in program.calls)
        manifest["scratch_register"] = code.combine(Opcode.MAXIMUM, scratch)
        code.yield_(Status.NEEDS_MEMORY)

        for index, (call, (tasks, width, arguments)) in enumerate(zip(program.calls, operands)):
            code.call(index, kernels[call.kernel.name], tasks, width, arguments)
        code.yield_(Status.DONE)
        manifest["max_arguments"] = max((len(arguments) for _, _, arguments in operands), default=0)
        return manifest

    def _input(self, buffer: Buffer) -> dict[str, Any]:
        for size in buffer.shape:
            if not isinstance(size, int) and atom_of(size) not in self.code.symbols:
                self.code.symbols[atom_of(size)] = self.code.register()
        return self._parameter(buffer) | {"default": self._weights.get(buffer)}

    def _output(self, buffer: Buffer) -> dict[str, Any]:
        assert buffer not in self._addresses, f"output '{buffer.name}' needs a buffer of its own"
        measures = self._measure(buffer)
        return self._parameter(buffer) | measures

    def _parameter(self, buffer: Buffer) -> dict[str, Any]:
        """Describe a buffer whose address the host supplies."""
        register = self.code.register()
        self._addresses[buffer] = register, self._zero
        return _describe_buffer(buffer) | {"address_register": register}

    def _measure(self, buffer: Buffer) -> dict[str, Any]:
        code = self.code
        self.place = f"tensor '{buffer.name}' of shape {buffer.shape}"
        sizes = [code.apply(Opcode.MAXIMUM, code.size(size), self._zero) for size in buffer.shape]
        total = code.combine(Opcode.MULTIPLY, (*sizes, code.constant(buffer.dtype.itemsize)))
        return {"shape_registers": sizes, "bytes_register": total}

    def _arena(self, program: Program) -> tuple[list[dict[str, Any]], int]:
        code = self.code
        ends: dict[Buffer, int] = {}
        covered: set[Buffer] = set()
        temporaries = []
        for placement in plan_arena(program.calls):
            buffer = placement.buffer
            measures = self._measure(buffer)
            offset = code.combine(Opcode.MAXIMUM, dict.fromkeys(ends[lower] for lower in placement.above))
            ends[buffer] = code.apply(
                Opcode.ADD, offset, code.round_up(measures["bytes_register"], ALIGNMENT)
            )
            covered.update(placement.above)
            self._addresses[buffer] = Frame.ARENA, offset
            lifetime = placement.first_call, placement.last_call
            temporaries.append(
                _describe_buffer(buffer) | measures | {"offset_register": offset, "lifetime": lifetime}
            )
        tops = dict.fromkeys(end for buffer, end in ends.items() if buffer not in covered)
        return temporaries, code.combine(Opcode.MAXIMUM, tops)

    def _figures(self, call: Call) -> dict[str, Any]:
        """Where a trace finds the call's shapes and its work."""
        size = self.code.size
        return {
            "shape_registers": [[*map(size, buffer.shape)] for buffer in call.buffers],
            "flops_register": size(call.flops),
            "bytes_register": size(call.bytes),
        }

    def _operands(self, call: Call) -> tuple[int, int, list[tuple[int, int]]]:
        code = self.code
        self.place = f"the work of '{call.name}'"
        as_bytes = code.apply(Opcode.DIVIDE, code.size(call.flops), code.constant(_FLOPS_PER_BYTE))
        work = code.apply(Opcode.ADD, as_bytes, code.size(call.bytes))
        width = code.apply(Opcode.DIVIDE, work, code.constant(_BYTES_PER_THREAD))
        arguments = [self._addresses[buffer] for buffer in call.buffers]
        arguments += [(code.size(size), self._zero) for size in call.sizes]
        return code.size(call.tasks), width, arguments


def _plain(size: Size) -> int | str:
    return size if isinstance(size, int) else str(size)


def _describe_buffer(buffer: Buffer) -> dict[str, Any]:
    return {"name": buffer.name, "dtype": buffer.dtype.name, "shape": [*map(_plain, buffer.shape)]}


def _describe_call(call: Call) -> dict[str, Any]:
    return {
        "name": call.name,
        "kernel": call.kernel.name,
        "nodes": call.nodes,
        "shapes": [[*map(_plain, buffer.shape)] for buffer in call.buffers],
        "dtypes": [buffer.dtype.name for buffer in call.buffers],
        "flops": _plain(call.flops),
        "bytes": _plain(call.bytes),
        "failures": call.failures,
    }
