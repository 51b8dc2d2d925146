"""The VM's CALL on a GPU: a launch that it does not wait for, or a new node of a CUDA graph."""

from tensmith.backends.cpu.vm import tracing
from tensmith.backends.cpu.vm.machine import Machine
from tensmith.backends.cuda.vm.stream import Stream
from tensmith.base.dtypes import float32, int32, int64
from tensmith.compiler.vm.instructions import CallField
from tensmith.ir.expr.scalar import Expr, cast, equal, expr, not_equal, smaller
from tensmith.ir.loop.builder import Array
from tensmith.runtime.abi import Context, Log, Register, Span
from tensmith.runtime.cuda.abi import Kernel, Queue

_MOST_BLOCKS = 2**31  # one too many, so that the driver refuses what would otherwise wrap round
_NODE_SLOTS, _NODE_PARAMETERS = 9, 5  # of `CUDA_KERNEL_NODE_PARAMS_v2`: all, and those before `kernelParams`


def launch_kernel(machine: Machine, words: Array, tasks: Expr, traced: Expr) -> None:
    b, stream = machine.b, Stream(machine)
    queue, index = stream.queue, words[CallField.INDEX]
    kernel = machine.at(queue[Queue.KERNELS]).shifted(words[CallField.KERNEL] * len(Kernel))
    counts = smaller(tasks, _MOST_BLOCKS), 1, 1, kernel[Kernel.THREADS], 1, 1, kernel[Kernel.SHARED_BYTES]
    geometry = [cast(expr(count), int32) for count in counts]
    function, parameters, queue[Queue.CALL] = kernel[Kernel.FUNCTION], queue[Queue.PARAMETERS], index
    with b.if_(traced):
        tracing.start_span(machine.registers, index, function, expr(1), machine.leave)
        stream.call(Queue.cuEventRecord, queue[Queue.START], stream.handle)
    with b.if_(equal(queue[Queue.GRAPH], 0)):
        stream.call(Queue.cuLaunchKernel, function, *geometry, stream.handle, parameters, 0)
    with b.else_():
        node, before = b.allocate(int64, _NODE_SLOTS), b.allocate(int64, 1)
        for slot in range(_NODE_SLOTS):
            node[slot] = 0
        node[0], node[_NODE_PARAMETERS], before[0] = function, parameters, queue[Queue.NODE]
        for place, count in enumerate(geometry, 2):
            node.view(int32)[place] = count
        dependencies = before.base, cast(not_equal(before[0], 0), int64)
        added = queue.address(Queue.NODE)
        stream.call(Queue.cuGraphAddKernelNode, added, queue[Queue.GRAPH], *dependencies, node.base)
    with b.if_(traced):
        _end_span(machine, stream)


def _end_span(machine: Machine, stream: Stream) -> None:
    """The span starts on the host's clock, and lasts as long as the GPU's events say."""
    queue, milliseconds = stream.queue, machine.b.allocate(float32, 1)
    stream.call(Queue.cuEventRecord, queue[Queue.END], stream.handle)
    stream.wait()
    stream.call(Queue.cuEventElapsedTime, milliseconds.base, queue[Queue.START], queue[Queue.END])
    span = machine.at(machine.record(Register.TRACE)[Log.NEXT])
    context, end = (
        machine.at(machine.record(Register.CONTEXTS)[0]),
        span[Span.START] + cast(milliseconds[0] * 1e6, int64),
    )
    context[Context.BUSY_FROM], context[Context.BUSY_UNTIL] = span[Span.START], end
    tracing.end_span(machine.registers)
    span[Span.END] = end
