"""Values whose records are in the host's memory, and whose elements are in the GPU's.

Elements come from a pool in stream order, so a tensor can be freed while its last reader is still queued.
"""

from functools import partial

from tensmith.backends.cpu.vm.heap import Heap
from tensmith.backends.cpu.vm.machine import Machine
from tensmith.backends.cuda.vm.stream import Stream
from tensmith.base.dtypes import DType
from tensmith.ir.expr.scalar import Expr, Operand, equal, not_equal
from tensmith.ir.loop.builder import Array
from tensmith.runtime.abi import Block, Kind, Value
from tensmith.runtime.cuda.abi import Elements, Inbox, Queue


class DeviceHeap(Heap):
    def __init__(self, machine: Machine) -> None:
        super().__init__(machine)
        self._stream = Stream(machine)

    def allocate(self, kind: Operand, tag: Operand, count: Expr, bytes_register: Expr | None = None) -> Array:
        if bytes_register is None:
            return super().allocate(kind, tag, count)
        tensor, size = super().allocate(kind, tag, count + len(Elements)), self._registers[bytes_register]
        tensor[Value.COUNT] = count
        stream, elements = self._stream, _elements(tensor)
        elements[Elements.OWNED], elements[Elements.BYTES], tensor[Value.DATA] = 0, size, 0
        with self._b.if_(size > 0):
            stream.queue[Queue.ASKED], pool = size, stream.queue[Queue.POOL]
            stream.call(Queue.cuMemAllocFromPoolAsync, tensor.address(Value.DATA), size, pool, stream.handle)
            elements[Elements.OWNED] = tensor[Value.DATA]
        return tensor

    def has_room(self, tensor: Array, size: Expr) -> Expr:
        elements = _elements(tensor)
        return not_equal(elements[Elements.OWNED], 0) & (size <= elements[Elements.BYTES])

    def read(self, address: Expr, dtype: DType) -> Expr:
        number = self._machine.at(self._stream.queue[Queue.INBOX]).shifted(Inbox.NUMBER)
        self._stream.call(Queue.cuMemcpyDtoHAsync, number.base, address, dtype.itemsize, self._stream.handle)
        self._stream.wait()
        return number.view(dtype)[0]

    def copy(self, destination: Expr, source: Expr, count: Expr) -> None:
        with self._b.if_(count > 0):
            self._stream.call(Queue.cuMemcpyDtoDAsync, destination, source, count, self._stream.handle)

    def _free(self, block: Array) -> None:
        b, value, stream = self._b, block.shifted(Block.VALUE), self._stream
        with b.if_(equal(value[Value.KIND], Kind.TENSOR)):
            owned = _elements(value)[Elements.OWNED]
            # As in `Gpu.release`, a failure is tried again and then left to the run's next call to report.
            with b.if_(not_equal(owned, 0)):
                free = partial(stream.attempt, Queue.cuMemFreeAsync, owned, stream.handle)
                with b.if_(not_equal(free(), 0)):
                    free()
        super()._free(block)


def _elements(tensor: Array) -> Array:
    return tensor.shifted(tensor[Value.COUNT] + Value.ITEMS)
