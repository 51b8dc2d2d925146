"""The VM's calls of the driver, all of which go to one stream."""

from tensmith.backends.cpu.vm.machine import Machine
from tensmith.base.dtypes import int32, int64, pointer
from tensmith.ir.expr.scalar import Expr, Operand, cast, not_equal
from tensmith.runtime.abi import SLOT_BYTES, Register, Status
from tensmith.runtime.cuda.abi import Inbox, Queue, State


class Stream:
    def __init__(self, machine: Machine) -> None:
        self._machine, self.queue = machine, machine.record(Register.QUEUE)
        self.handle = self.queue[Queue.STREAM]

    def attempt(self, function: Queue, *arguments: Operand) -> Expr:
        """Gives the `CUresult`."""
        return self._machine.b.call(self.queue.view(pointer)[function], arguments, int32)

    def call(self, function: Queue, *arguments: Operand) -> None:
        result = self.attempt(function, *arguments)
        with self._machine.b.if_(not_equal(result, 0)):
            self.queue[Queue.FAILED] = function
            self._machine.leave(Status.DRIVER_FAILED, cast(result, int64))

    def wait(self) -> None:
        """Until all kernels have ended. If one has failed, what the others computed means nothing."""
        machine, inbox = self._machine, self.queue[Queue.INBOX]
        self.call(
            Queue.cuMemcpyDtoHAsync, inbox, self.queue[Queue.STATE], Inbox.NUMBER * SLOT_BYTES, self.handle
        )
        self.call(Queue.cuStreamSynchronize, self.handle)
        with machine.b.if_(not_equal(machine.at(inbox)[State.CODE], 0)):
            machine.leave(Status.KERNEL_FAILED, machine.at(inbox)[State.CALL])
