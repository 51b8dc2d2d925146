"""A runner as one of the runtime's devices. Its host in C serves the VM's needs for memory and threads."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import numpy as np

from tensmith.backends.cpu.host.runner import Command
from tensmith.base.errors import InputError, UnsupportedError
from tensmith.base.target import Target
from tensmith.remote.runner.invocation import Invocation
from tensmith.remote.runner.process import Runner
from tensmith.remote.runner.tensors import BufferPool, RunnerTensor
from tensmith.runtime.abi import SLOT_BYTES, Failure, Kind, Status, Value
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.device import Allocator, Device, LoadedCode, Refusal, Vm, require_runnable
from tensmith.runtime.driver import Driver
from tensmith.runtime.heap import Heap, dtype_of
from tensmith.runtime.manifest import Manifest
from tensmith.runtime.marshalling import Packed
from tensmith.runtime.signature import require_no_text
from tensmith.runtime.trace import Recorder, Trace

_WORD = np.dtype(np.int64)
_WORDS_A_RUN = 3  # its start, its end, and the extent of the log


class RunnerDevice(Device, Allocator):
    """One thread uses it, and makes each call through `invocation`."""

    current: Invocation

    def __init__(self, runner: Runner, target: Target) -> None:
        self.runner, self.target, self.buffers, self.threads = runner, target, BufferPool(runner), 1

    def invocation(self, call: Callable[[], Any], threads: int) -> Invocation:
        def perform(invocation: Invocation) -> Any:
            self.current = invocation
            return call()

        return Invocation(perform, threads)

    def load(self, artifact: Artifact, threads: int | None, stack: ExitStack) -> LoadedCode:
        require_no_text(artifact.manifest, "a runner")
        target = artifact.manifest.target
        require_runnable(artifact, self.target, self.runner.cpu_problem(target.features, target.vector_bytes))
        if names := artifact.manifest.host_functions:
            raise UnsupportedError(f"{artifact.name} calls '{names[0]}', which needs Python on the device")
        return _SentCode(self, artifact, self.share(threads), stack)

    def driver(self, manifest: Manifest, vm: Vm) -> Driver:
        return Driver(manifest, self, vm)

    def share(self, threads: int | None) -> int:
        return min(threads or self.threads, self.threads)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> RunnerTensor:
        return self.current.tensor(partial(self.buffers.empty, dtype, shape, None))

    def address_of(self, tensor: Any) -> int:
        if isinstance(tensor, RunnerTensor):
            return tensor.address
        return self.current.tensor(partial(self.buffers.store, tensor, "an input")).address


class _SentCode(LoadedCode):
    def __init__(self, device: RunnerDevice, artifact: Artifact, threads: int, stack: ExitStack) -> None:
        self.device, self.manifest, self.threads, runner = device, artifact.manifest, threads, device.runner

        def send(data: Any, what: str) -> closing[RunnerTensor]:
            return closing(device.buffers.store(np.asarray(data), what))

        with send(image := artifact.section("image"), "the code") as sent:
            self.address = runner.obtain("the code", Command.MAP_CODE, sent.address, len(image))
        stack.callback(runner.tell, Command.UNMAP_CODE, self.address, len(image))
        self.register_count = len(artifact.section("registers")) // SLOT_BYTES
        needs = [(region.arena_register, region.scratch_register) for region in self.manifest.regions]
        parts = {name: artifact.section(name) for name in ("program", "weights", "registers")}
        self._sections = [stack.enter_context(send(data, f"the {x}")).address for x, data in parts.items()]
        self._needs = stack.enter_context(send(np.array(needs, _WORD), "the program")).address

    def open_vm(self) -> Vm:
        """The record is host.c's `Code`."""
        device, counts = self.device, (self.register_count, self.manifest.max_arguments)
        code = self.address, self.manifest.vm_entry, *self._sections, *counts, self._needs, *self.scratchpad
        with closing(device.buffers.store(np.array(code, _WORD), "the program")) as sent:
            model = device.runner.obtain("the model", Command.OPEN, sent.address, self.threads)
        return _RunnerVm(self, model)


class _RunnerVm(Vm):
    def __init__(self, code: _SentCode, model: int) -> None:
        self._code, self._device, self._runner, self._model = code, code.device, code.device.runner, model
        self.registers = _Mirror(self._runner, self._ask(Command.REGISTERS), code.register_count)
        self.failure = _Mirror(self._runner, self._ask(Command.FAILURE), len(Failure))
        self.heap, self.prepare, self.launch = _RunnerHeap(self._runner), self._prepare, self._launch
        self._frame, self._refusal = 0, ""

    def supply(self, temporaries: int, scratch: int, threads: int, held: int) -> None:
        if self._refusal:
            raise Refusal(self._refusal)

    def grow_heap(self, wanted: int) -> None:
        raise Refusal("the device has no more to spare")

    def open_frame(self, packed: Packed, threads: int) -> int:
        """The result is read from the heap later, so that is swept only when the invocation ends."""
        words, start, call = packed.words.tolist(), 0, self._device.current
        make = partial(self._device.buffers.empty, _WORD, (len(words),), "the arguments")
        self._frame = call.tensor(make).address
        while start < len(words):
            items = range(start + Value.ITEMS, start + Value.ITEMS + words[start + Value.COUNT])
            for place in items if words[start + Value.KIND] != Kind.TENSOR else ():
                if not words[place] & 1:
                    words[place] += self._frame - packed.address
            start = items.stop
        self._runner.write_words(self._frame, words)
        call.callback(self._runner.tell, Command.SWEEP, self._model)
        return self._frame

    def close(self) -> None:
        self._runner.tell(Command.CLOSE, self._model)

    def _prepare(self, entry: int) -> int:
        self._frame = 0
        return self._ask(Command.PREPARE, entry) or Status.NEEDS_MEMORY

    def _launch(self, position: int) -> int:
        code, call = self._code, self._device.current
        timer = code.address + code.manifest.timer_entry if call.traced else 0
        with closing(self._device.buffers.empty(_WORD, (call.count, _WORDS_A_RUN), "the timings")) as times:
            if status := self._ask(Command.RUN, position, self._frame, call.count, timer, times.address):
                if self._refusal and status != Status.NEEDS_MEMORY:
                    raise InputError(f"the device is out of memory: {self._refusal}")
                return status
            runs = times.read().tolist()
        call.spans = [(start, end) for start, end, _ in runs]
        if call.traced:
            ends = [extent // SLOT_BYTES for *_, extent in runs]
            logs = np.split(self._runner.read(self._ask(Command.LOG), (ends[-1],), _WORD), ends)
            recorders = (Recorder.replay(code.manifest, log, self.registers[:]) for log in logs)
            call.traces = [Trace(None, *span, code.threads, log) for span, log in zip(call.spans, recorders)]
        return Status.DONE

    def _ask(self, command: Command, *operands: int) -> int:
        if operands:  # the VM runs
            self.registers.words = self.failure.words = None
        reply, self._refusal = self._runner.ask(command, self._model, *operands)
        return reply


class _Mirror:
    """Words on the device. Writes go through, and the first read after a run fetches them all."""

    def __init__(self, runner: Runner, address: int, count: int) -> None:
        self._runner, self._address, self._count = runner, address, count
        self.words: list[int] | None = None

    def __getitem__(self, index: Any) -> Any:
        self.words = self.words or self._runner.read_words(self._address, self._count)
        return self.words[index]

    def __setitem__(self, index: int, value: int) -> None:
        self._runner.write_words(self._address + SLOT_BYTES * index, [value])
        if self.words:
            self.words[index] = value


class _RunnerHeap(Heap):
    def __init__(self, runner: Runner) -> None:
        self._runner, self.words = runner, self

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, int):
            return self[index : index + 1][0]
        return self._runner.read_words(SLOT_BYTES * index.start, index.stop - index.start)

    def take(self, address: int, captured: bool = False) -> Any:
        _, rank, tag, data, _ = self._runner.read_words(address, Value.ITEMS)
        shape = self._runner.read_words(address + SLOT_BYTES * Value.ITEMS, rank)
        view = RunnerTensor(self._runner, data, dtype_of(tag), tuple(shape), lambda: None)
        return view.read() if captured else view
