"""Reference-counted values, in blocks from the host's `malloc`.

Values never change once they are shared, so there are no cycles. A failed run needs no unwinding either:
every block is on one list, and a sweep frees them all.
"""

from tensmith.backends.cpu.vm.machine import Machine
from tensmith.base.dtypes import DType, int64, pointer, uint8
from tensmith.ir.expr.scalar import Expr, Operand, bitcast, equal, expr, not_equal
from tensmith.ir.loop.builder import Array
from tensmith.runtime.abi import ALIGNMENT, SLOT_BYTES, Block, Kind, Register, Status, Value

_COPIED_BYTES = 32


def address(record: Array) -> Expr:
    return bitcast(record.base, int64)


def _is_value(item: Expr) -> Expr:
    return not_equal(item, 0) & equal(item & 1, 0)


class Heap:
    def __init__(self, machine: Machine) -> None:
        self._machine, self._b, self._registers = machine, machine.b, machine.registers
        # Values with no references, linked through that field. A list keeps long chains off the native stack.
        self._dead = machine.b.cell(expr(0), "dead")

    def allocate(self, kind: Operand, tag: Operand, count: Expr, bytes_register: Expr | None = None) -> Array:
        """A value with one reference and `count` items to fill, and for a tensor, room for its elements.

        This may return to the host and repeat the instruction, which must have changed nothing yet.
        """
        machine, b, registers = self._machine, self._b, self._registers
        header = (count + (Block.VALUE + Value.ITEMS)) * SLOT_BYTES
        elements, detail = expr(0), expr(0)
        if bytes_register is not None:
            elements, detail = registers[bytes_register], bytes_register
        with b.if_(elements > registers[Register.HEAP_LIMIT] - registers[Register.HEAP_BYTES]):
            machine.leave(Status.NEEDS_HEAP, detail)
        size = header if bytes_register is None else header + elements + ALIGNMENT
        block = b.array(b.call(machine.record(Register.MALLOC).base, (size,), pointer), int64)
        with b.if_(equal(address(block), 0)):
            machine.leave(Status.OUT_OF_MEMORY, detail)
        registers[Register.HEAP_BYTES] += size
        registers[Register.SERIAL] += 1
        older = registers[Register.HEAP]
        block[Block.OLDER], block[Block.NEWER], block[Block.BYTES] = older, 0, size
        block[Block.SERIAL] = registers[Register.SERIAL]
        with b.if_(not_equal(older, 0)):
            machine.at(older)[Block.NEWER] = address(block)
        registers[Register.HEAP] = address(block)
        value = block.shifted(Block.VALUE)
        value[Value.KIND], value[Value.TAG], value[Value.COUNT], value[Value.REFERENCES] = kind, tag, count, 1
        value[Value.DATA] = (address(block) + header + (ALIGNMENT - 1)) & -ALIGNMENT
        return value

    def has_room(self, tensor: Array, size: Expr) -> Expr:
        """Whether it has `size` bytes of its own. The elements of a constant lie outside its block."""
        block = tensor.shifted(-Block.VALUE)
        start = tensor[Value.DATA] - address(block)
        return (start > 0) & (start + size <= block[Block.BYTES])

    def read(self, address: Expr, dtype: DType) -> Expr:
        """An element of a tensor."""
        return self._machine.at(address).view(dtype)[0]

    def copy(self, destination: Expr, source: Expr, count: Expr) -> None:
        b = self._b
        target, origin = (self._machine.at(place).view(uint8) for place in (destination, source))
        whole = count & -_COPIED_BYTES
        with b.loop(b.index(whole / _COPIED_BYTES)) as i:
            target.store(i * _COPIED_BYTES, origin.load(i * _COPIED_BYTES, _COPIED_BYTES))
        with b.loop(b.index(count - whole)) as i:
            target[whole + i] = origin[whole + i]

    def retain(self, value: Expr) -> None:
        with self._b.if_(_is_value(value)):
            self._machine.at(value)[Value.REFERENCES] += 1

    def release(self, value: Expr) -> None:
        """Give up a reference to `value`. It stays readable until `collect`."""
        with self._b.if_(_is_value(value)):
            record = self._machine.at(value)
            left = record[Value.REFERENCES] - 1
            record[Value.REFERENCES] = left
            with self._b.if_(equal(left, 0)):
                record[Value.REFERENCES], self._dead.value = self._dead.value, value

    def collect(self) -> None:
        """Free the values that have lost their last reference."""
        b = self._b
        with b.forever():
            with b.if_(equal(self._dead.value, 0)):
                b.break_()
            value = self._machine.at(self._dead.value)
            self._dead.value = value[Value.REFERENCES]
            with b.if_(not_equal(value[Value.KIND], Kind.TENSOR)), b.loop(b.index(value[Value.COUNT])) as i:
                self.release(value[i + Value.ITEMS])
            self._unlink_and_free(value.shifted(-Block.VALUE))

    def sweep(self) -> None:
        b, registers = self._b, self._registers
        with b.forever():
            with b.if_(equal(registers[Register.HEAP], 0)):
                b.break_()
            block = self._machine.record(Register.HEAP)
            registers[Register.HEAP] = block[Block.OLDER]
            with b.if_(not_equal(block[Block.BYTES], 0)):
                self._free(block)
        registers[Register.HEAP_BYTES] = 0

    def _unlink_and_free(self, block: Array) -> None:
        machine, b, registers = self._machine, self._b, self._registers
        older, newer = block[Block.OLDER], block[Block.NEWER]
        with b.if_(not_equal(older, 0)):
            machine.at(older)[Block.NEWER] = newer
        with b.if_(not_equal(newer, 0)):
            machine.at(newer)[Block.OLDER] = older
        with b.else_():
            registers[Register.HEAP] = older
        registers[Register.HEAP_BYTES] -= block[Block.BYTES]
        self._free(block)

    def _free(self, block: Array) -> None:
        self._b.call(self._machine.record(Register.FREE).base, (block.base,))
