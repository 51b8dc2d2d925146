"""The loop that runs the VM's instructions, and the instructions for sizes and kernels."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TypeAlias

from tensmith.backends.cpu.vm import tracing
from tensmith.backends.cpu.vm.heap import Heap
from tensmith.backends.cpu.vm.machine import Machine
from tensmith.backends.cpu.vm.procedures import Procedures
from tensmith.base.dtypes import float64, int64, pointer
from tensmith.compiler.vm.instructions import CallField, Opcode
from tensmith.ir.expr.scalar import Expr, bitcast, cast, equal, larger, not_equal, select, smaller
from tensmith.ir.loop.builder import Array, Builder
from tensmith.ir.loop.nodes import Function
from tensmith.runtime.abi import Failure, Log, Register, Status

VM_NAME = "tensmith_vm"

# Runs a CALL's kernel, given the instruction's words, its tasks, and whether the run is traced.
Launch: TypeAlias = Callable[[Machine, Array, Expr, Expr], None]


def vm_function(procedures: bool, launch: Launch | None = None, heap: type[Heap] = Heap) -> Function:
    """Without `procedures`, the loop has only what a straight-line model needs, and compiles sooner.

    Another kind of processor has its own way to `launch` a kernel, and its own `heap`.
    """
    b = Builder(VM_NAME, returns=int64)
    machine = Machine(b)
    handlers: dict[Opcode, Callable[[Array], None]] = {
        **{opcode: partial(_arithmetic, machine, opcode) for opcode in Opcode if opcode < Opcode.REQUIRE},
        Opcode.REQUIRE: partial(_require, machine),
        Opcode.YIELD: partial(_yield, machine),
        Opcode.CALL: partial(_call, machine, launch or _run_on_threads),
        Opcode.JUMP_IF_EQUAL: partial(_jump_if_equal, machine),
    }
    extension = Procedures(machine, heap(machine)) if procedures else None
    if extension:
        handlers |= extension.handlers
    with b.forever():
        words = machine.program.shifted(machine.position.value)
        found = words[0]
        with ExitStack() as chain:  # LLVM makes a chain of `else` into a jump table
            for opcode, handler in handlers.items():
                with b.if_(equal(found, opcode)):
                    handler(words)
                chain.enter_context(b.else_())
        if extension:
            extension.heap.collect()
    return b.finish()


def _arithmetic(machine: Machine, opcode: Opcode, words: Array) -> None:
    registers, result = machine.registers, words[1]
    x, y = registers[words[2]], registers[words[3]]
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
    if opcode in overflows:
        with machine.b.if_(overflows[opcode]):
            machine.leave(Status.OVERFLOW, result)
    registers[result] = values[opcode]
    machine.position.value += 4


def _require(machine: Machine, words: Array) -> None:
    with machine.b.if_(machine.registers[words[1]] < 0):
        machine.leave(Status.CHECK_FAILED, words[2])
    machine.position.value += 3


def _yield(machine: Machine, words: Array) -> None:
    machine.position.value += 3
    machine.leave(words[1], words[2])


def _jump_if_equal(machine: Machine, words: Array) -> None:
    same = equal(machine.registers[words[2]], machine.registers[words[3]])
    machine.position.value = select(same, words[1], machine.position.value + 4)


def _call(machine: Machine, launch: Launch, words: Array) -> None:
    b, registers = machine.b, machine.registers
    tasks, count = registers[words[CallField.TASKS]], words[CallField.ARGUMENT_COUNT]
    following = b.let(machine.position.value + 2 * count + CallField.ARGUMENTS)
    with b.if_(tasks > 0):
        machine.spend(larger(registers[words[CallField.WIDTH]], 1))
        arguments, pairs = machine.record(Register.ARGUMENTS), words.shifted(CallField.ARGUMENTS)
        with b.loop(b.index(count)) as i:
            arguments[i] = registers[pairs[2 * i]] + registers[pairs[2 * i + 1]]
        traced = not_equal(registers[Register.TRACE], 0)
        launch(machine, words, tasks, traced)
        with b.if_(traced), b.if_(not_equal(machine.record(Register.TRACE)[Log.PAUSES], 0)):
            machine.position.value = following
            machine.leave(Status.CALL_ENDED, words[CallField.INDEX])
    machine.position.value = following


def _run_on_threads(machine: Machine, words: Array, tasks: Expr, traced: Expr) -> None:
    b, registers, index = machine.b, machine.registers, words[CallField.INDEX]
    entry = b.cell(registers[Register.IMAGE] + words[CallField.KERNEL], "entry")
    arguments, contexts = machine.record(Register.ARGUMENTS), machine.record(Register.CONTEXTS).view(pointer)
    threads = smaller(smaller(registers[Register.THREADS], registers[words[CallField.WIDTH]]), tasks)
    with b.if_(traced):
        entry.value = tracing.start_span(registers, index, entry.value, threads, machine.leave)
    kernel = bitcast(entry.value, pointer)
    with b.if_(threads > 1):
        launch, pool = machine.record(Register.LAUNCH).base, machine.record(Register.POOL).base
        ran = b.call(launch, (pool, kernel, contexts.base, arguments.base, tasks, threads), int64)
        with b.if_(equal(ran, 0)):
            machine.leave(Status.NEEDS_WORKERS)
    with b.else_():
        b.call(kernel, (contexts[0], arguments.base, 0, tasks))
    with b.if_(traced):
        tracing.end_span(registers)
    with b.if_(not_equal(machine.record(Register.ERROR)[Failure.CODE], 0)):
        machine.leave(Status.KERNEL_FAILED, index)
