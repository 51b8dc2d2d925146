"""The VM's instructions, and the loop that runs them.

A program is a list of 64-bit words: an opcode, then its operands. The loop travels with the program, so the
instruction set is free to change between releases.
"""

from enum import IntEnum

from tensmith.backend.native import tracing
from tensmith.base.dtypes import float64, int64, pointer
from tensmith.ir.expr.scalar import Expr, Operand, bitcast, cast, equal, larger, not_equal, select, smaller
from tensmith.ir.loop.builder import Array, Builder
from tensmith.ir.loop.nodes import Function
from tensmith.runtime.abi import Failure, Frame, Log, Status

VM_NAME = "tensmith_vm"


class Opcode(IntEnum):
    # Operands: the register of the result, and two more registers.
    ADD = 0
    MULTIPLY = 1
    DIVIDE = 2  # rounds down; as in kernels, a divisor below 1 counts as 1
    REMAINDER = 3
    MINIMUM = 4
    MAXIMUM = 5
    # Operands: a register that must not be negative, and the check's index.
    REQUIRE = 6
    # Operands: the `Status` to return.
    YIELD = 7
    # Operands: see `CallField`.
    CALL = 8


class CallField(IntEnum):
    INDEX = 1
    KERNEL = 2  # its offset in the image
    TASKS = 3  # a register
    WIDTH = 4  # a register: the most threads that the call can keep busy
    ARGUMENT_COUNT = 5
    ARGUMENTS = 6  # two registers for each, whose sum is the argument


def vm_function() -> Function:
    return _Loop().build()


class _Loop:
    def __init__(self) -> None:
        self.b = b = Builder(VM_NAME, returns=int64)
        self.registers = b.array(b.parameter("registers", pointer), int64)
        self.position = b.cell(b.parameter("position", int64), "position")

    def build(self) -> Function:
        b = self.b
        program = self._record(Frame.PROGRAM)
        with b.forever():
            words = program.shifted(self.position.value)
            opcode = words[0]
            with b.if_(equal(opcode, Opcode.CALL)):
                self._call(words)
            with b.if_(opcode < Opcode.REQUIRE):
                self._arithmetic(opcode, words)
            with b.if_(equal(opcode, Opcode.REQUIRE)):
                with b.if_(self.registers[words[1]] < 0):
                    self._leave(Status.CHECK_FAILED, words[2])
                self.position.value += 3
            with b.if_(equal(opcode, Opcode.YIELD)):
                self.position.value += 2
                self._leave(words[1])
        return b.finish()

    def _record(self, slot: Frame) -> Array:
        return self.b.array(self.registers.view(pointer)[slot], int64)

    def _leave(self, status: Operand, detail: Operand = 0) -> None:
        self.registers[Frame.POSITION] = self.position.value
        self.registers[Frame.DETAIL] = detail
        self.b.return_(status)

    def _arithmetic(self, opcode: Expr, words: Array) -> None:
        b, result = self.b, words[1]
        x, y = self.registers[words[2]], self.registers[words[3]]
        total, product, divisor = x + y, x * y, larger(y, 1)
        remainder = x % divisor
        values = {
            Opcode.ADD: total,
            Opcode.MULTIPLY: product,
            Opcode.DIVIDE: x / divisor - cast(remainder < 0, int64),
            Opcode.REMAINDER: select(remainder < 0, remainder + divisor, remainder),
            Opcode.MINIMUM: smaller(x, y),
            Opcode.MAXIMUM: larger(x, y),
        }
        overflows = {
            Opcode.ADD: (x ^ total) & (y ^ total) < 0,
            # A product that wrapped is off by a multiple of 2**64, far more than rounding explains.
            Opcode.MULTIPLY: abs(cast(x, float64) * cast(y, float64) - cast(product, float64)) > 2.0**62,
        }
        for operation, value in values.items():
            with b.if_(equal(opcode, operation)):
                if operation in overflows:
                    with b.if_(overflows[operation]):
                        self._leave(Status.OVERFLOW, result)
                self.registers[result] = value
        self.position.value += 4

    def _call(self, words: Array) -> None:
        b, registers = self.b, self.registers
        tasks, count = registers[words[CallField.TASKS]], words[CallField.ARGUMENT_COUNT]
        with b.if_(tasks > 0):
            arguments, pairs = self._record(Frame.ARGUMENTS), words.shifted(CallField.ARGUMENTS)
            with b.loop(b.index(count)) as i:
                arguments[i] = registers[pairs[2 * i]] + registers[pairs[2 * i + 1]]
            entry = b.cell(registers[Frame.IMAGE] + words[CallField.KERNEL], "entry")
            contexts = self._record(Frame.CONTEXTS).view(pointer)
            threads = smaller(smaller(registers[Frame.THREADS], registers[words[CallField.WIDTH]]), tasks)
            traced, index = not_equal(registers[Frame.TRACE], 0), words[CallField.INDEX]
            with b.if_(traced):
                entry.value = tracing.start_span(registers, index, entry.value, threads, self._leave)
            kernel = bitcast(entry.value, pointer)
            with b.if_(threads > 1):
                launch, pool = self._record(Frame.LAUNCH).base, self._record(Frame.POOL).base
                ran = b.call(launch, (pool, kernel, contexts.base, arguments.base, tasks, threads), int64)
                with b.if_(equal(ran, 0)):
                    self._leave(Status.NEEDS_WORKERS)
            with b.else_():
                b.call(kernel, (contexts[0], arguments.base, 0, tasks))
            with b.if_(traced):
                tracing.end_span(registers)
            with b.if_(not_equal(self._record(Frame.ERROR)[Failure.CODE], 0)):
                self._leave(Status.KERNEL_FAILED, index)
            with b.if_(traced), b.if_(not_equal(self._record(Frame.TRACE)[Log.PAUSES], 0)):
                self.position.value += 2 * count + CallField.ARGUMENTS
                self._leave(Status.CALL_ENDED, index)
        self.position.value += 2 * count + CallField.ARGUMENTS
