"""Writes the instructions of one straight-line program: a prologue that works out sizes, and then the calls.

A region calls nothing but kernels, so no two are ever active in one run, and they all use the same arena.
"""

from msgspec.structs import asdict

from tensmith.base.dtypes import DType
from tensmith.compiler.vm.arena import plan_arena
from tensmith.compiler.vm.instructions import Opcode
from tensmith.compiler.vm.listing import Listing, plain
from tensmith.compiler.vm.program import THREADS, Buffer, KernelCall, Program
from tensmith.ir.expr.index import Shape
from tensmith.ir.expr.size import Size, atom_of, leaves
from tensmith.runtime.abi import ALIGNMENT, Register
from tensmith.runtime.manifest import Allocation, CallEntry, RegionEntry, Temporary

# A thread is worth its dispatch for about two microseconds of work. That is the time to move this many
# bytes, and a core does about `_FLOPS_PER_BYTE` operations while it moves one.
_BYTES_PER_THREAD = 32 * 1024
_FLOPS_PER_BYTE = 4


def measure(listing: Listing, name: str, dtype: DType, shape: Shape) -> Allocation:
    code, listing.place = listing.code, f"tensor '{name}' of shape {shape}"
    sizes = [code.apply(Opcode.MAXIMUM, code.size(size), code.constant(0)) for size in shape]
    total = code.combine(Opcode.MULTIPLY, (*sizes, code.constant(dtype.itemsize)))
    return Allocation(name, dtype.name, [*map(plain, shape)], sizes, total)


def _uses_threads(size: Size) -> bool:
    return atom_of(THREADS) in leaves(size)


class RegionWriter:
    """The symbols must have registers before the prologue, and the inputs and outputs addresses after it."""

    def __init__(self, listing: Listing, program: Program) -> None:
        self._listing, self._code, self._program = listing, listing.code, program
        self._code.forget()
        self.index, self._first_register = len(listing.manifest.regions), len(self._code.registers)
        self._zero = self._code.constant(0)
        # Each buffer's address, as a pair of registers to add.
        self._addresses = {
            buffer: (self._code.register(), self._zero) for buffer in (*program.inputs, *program.outputs)
        }
        self._calls: list[tuple[int, int]] = []  # each one's index, and the register of its width

    def address_register(self, buffer: Buffer) -> int:
        return self._addresses[buffer][0]

    def write_prologue(self) -> RegionEntry:
        listing, code, program = self._listing, self._code, self._program
        for check in program.checks:
            index = listing.add_check(check.message, [*map(code.size, check.values)])
            code.emit(Opcode.REQUIRE, code.size(check.margin), index)
        symbols = {str(atom): register for atom, register in code.symbols.items()}
        outputs = [measure(listing, each.name, each.dtype, each.shape) for each in program.outputs]
        temporaries, arena = self._arena()
        for call in program.calls:
            self._prepare(call)
        needs = dict.fromkeys(code.size(call.scratch_bytes) for call in program.calls)
        scratch = code.combine(Opcode.MAXIMUM, needs)
        own = self._first_register, len(code.registers)
        listing.manifest.regions.append(
            entry := RegionEntry(symbols, outputs, temporaries, arena, scratch, own)
        )
        return entry

    def write_calls(self) -> None:
        code = self._code
        # The host may change its threads between the prologue and here, and even during the calls.
        if any(map(_uses_threads, (size for call in self._program.calls for size in call.sizes))):
            code.symbols[atom_of(THREADS)] = code.load(Opcode.MAXIMUM, Register.THREADS, code.constant(1))
        prepared = [
            self._operands(call, *rest) for call, rest in zip(self._program.calls, self._calls, strict=True)
        ]
        for call, operands in zip(self._program.calls, prepared):
            if call.hands_over:
                skip = code.emit(Opcode.JUMP_IF_EQUAL, 0, *map(self.address_register, call.buffers))
            code.call(*operands)
            if call.hands_over:
                code.words[skip + 1] = len(code.words)

    def _arena(self) -> tuple[list[Temporary], int]:
        code, first_call = self._code, len(self._listing.manifest.calls)
        ends: dict[Buffer, int] = {}
        covered: set[Buffer] = set()
        temporaries = []
        for placement in plan_arena(self._program.calls):
            buffer = placement.buffer
            entry = measure(self._listing, buffer.name, buffer.dtype, buffer.shape)
            offset = code.combine(Opcode.MAXIMUM, dict.fromkeys(ends[lower] for lower in placement.above))
            ends[buffer] = code.apply(Opcode.ADD, offset, code.round_up(entry.bytes_register, ALIGNMENT))
            covered.update(placement.above)
            self._addresses[buffer] = Register.ARENA, offset
            lifetime = first_call + placement.first_call, first_call + placement.last_call
            temporaries.append(Temporary(**asdict(entry), offset_register=offset, lifetime=lifetime))
        tops = dict.fromkeys(end for buffer, end in ends.items() if buffer not in covered)
        return temporaries, code.combine(Opcode.MAXIMUM, tops)

    def _prepare(self, call: KernelCall) -> None:
        listing, code = self._listing, self._code
        listing.place = f"the work of '{call.name}'"
        as_bytes = code.apply(Opcode.DIVIDE, code.size(call.flops), code.constant(_FLOPS_PER_BYTE))
        work = code.apply(Opcode.ADD, as_bytes, code.size(call.bytes))
        width = code.apply(Opcode.DIVIDE, work, code.constant(_BYTES_PER_THREAD))
        for size in (*call.sizes, call.tasks):
            if not _uses_threads(size):
                code.size(size)
        arguments = len(call.buffers) + len(call.sizes)
        listing.manifest.max_arguments = max(listing.manifest.max_arguments, arguments)
        self._calls.append((len(listing.manifest.calls), width))
        listing.manifest.calls.append(self._describe(call))

    def _operands(
        self, call: KernelCall, index: int, width: int
    ) -> tuple[int, int, int, int, list[tuple[int, int]]]:
        size = self._code.size
        arguments = [*map(self._address, call.buffers), *((size(each), self._zero) for each in call.sizes)]
        return index, self._listing.kernels[call.kernel], size(call.tasks), width, arguments

    def _address(self, buffer: Buffer) -> tuple[int, int]:
        if buffer.role == "weight":
            return Register.WEIGHTS, self._code.constant(self._listing.weights[buffer])
        return self._addresses[buffer]

    def _describe(self, call: KernelCall) -> CallEntry:
        size = self._code.size
        return CallEntry(
            name=call.name,
            kernel=call.kernel.name,
            nodes=call.nodes,
            region=self.index,
            dtypes=[buffer.dtype.name for buffer in call.buffers],
            shapes=[[*map(plain, buffer.shape)] for buffer in call.buffers],
            flops=plain(call.flops),
            bytes=plain(call.bytes),
            shape_registers=[[*map(size, buffer.shape)] for buffer in call.buffers],
            flops_register=size(call.flops),
            bytes_register=size(call.bytes),
            failures=call.failures,
        )
