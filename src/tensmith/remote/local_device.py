"""The machine that the server runs on, as a device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith import threads
from tensmith.api.model import Model
from tensmith.api.timing import Timing
from tensmith.base.os import Mapping
from tensmith.profiling import MetricCollector, PapiCollector, PerfCollector, Report
from tensmith.remote.buffers import BufferPool
from tensmith.remote.device import (
    Acquire,
    BenchmarkPlan,
    Description,
    Device,
    DeviceSettings,
    DeviceTensor,
    Feeds,
    ProfilePlan,
    Program,
)
from tensmith.remote.scratchpad import Scratchpad
from tensmith.runtime.executable import Executable
from tensmith.runtime.values import Closure, Value

_COLLECTORS: dict[str, Callable[[Sequence[str]], MetricCollector]] = {
    "perf": PerfCollector,
    "papi": PapiCollector,
}


class LocalTensor(DeviceTensor):
    def __init__(self, source: NDArray[Any], memory: NDArray[np.uint8], free: Callable[[], object]) -> None:
        self.dtype, self.shape, self._free = source.dtype, source.shape, free
        self._array: NDArray[Any] = np.ndarray(source.shape, source.dtype, memory.data)
        self._array[...] = source

    def read(self) -> NDArray[Any]:
        return self._array

    def close(self) -> None:
        self._free()


class LocalDevice(Device):
    def __init__(self, settings: DeviceSettings) -> None:
        self._settings = settings
        self._buffers = BufferPool()
        self._scratchpad = Scratchpad(settings.scratchpad_bytes)

    def resources(self) -> Sequence[tuple[str, Acquire]]:
        return [
            ("the worker threads", self._worker_threads),
            ("the buffer pool", lambda: closing(self._buffers)),
            ("the scratchpad", self._scratchpad_memory),
        ]

    def describe(self) -> Description:
        return Description(self._settings.target, threads.count(), self._scratchpad.size)

    def load(self, path: Path, threads: int | None) -> Program:
        with ExitStack() as stack:
            executable = stack.enter_context(Executable(path, threads))
            if share := executable.manifest.get("scratchpad_bytes"):
                what = f"the model, with a tile for each of {executable.threads} threads,"
                offset = self._scratchpad.reserve(share * executable.threads, what)
                stack.callback(self._scratchpad.free, offset)
                executable.use_scratchpad(self._mapping.address + offset)
            executable.thread_ids()  # starts the workers, whose code comes with an artifact
            return LocalProgram(self, executable, stack.pop_all().close)

    def store(self, array: NDArray[Any], scratchpad: bool) -> DeviceTensor:
        if scratchpad:
            offset = self._scratchpad.reserve(array.nbytes, "a tensor")
            memory = np.frombuffer(self._mapping.view(), np.uint8)[offset:]
            return LocalTensor(array, memory, lambda: self._scratchpad.free(offset))
        block = self._buffers.take(array.nbytes)
        return LocalTensor(array, block, lambda: self._buffers.give_back(block))

    @contextmanager
    def _worker_threads(self) -> Iterator[None]:
        threads.configure(self._settings.threads or threads.count())
        yield
        threads.shutdown()

    @contextmanager
    def _scratchpad_memory(self) -> Iterator[None]:
        self._mapping = Mapping("scratchpads", self._scratchpad.size)
        yield
        self._mapping.close()


class LocalProgram(Program):
    def __init__(self, device: LocalDevice, executable: Executable, close: Callable[[], None]) -> None:
        self._device, self._executable, self._close = device, executable, close
        self.inputs, self.outputs, self.threads = executable.inputs, executable.outputs, executable.threads
        self.functions = list(executable.manifest["functions"])

    def run(self, feeds: Feeds, outputs: Sequence[str] | None, keep: bool) -> Sequence[Any]:
        results = self._executable.run(_arrays(feeds), outputs)
        return [self._device.store(result, False) for result in results] if keep else results

    def benchmark(self, feeds: Feeds, plan: BenchmarkPlan) -> Timing:
        return Model(self._executable).benchmark(_arrays(feeds), **asdict(plan))

    def profile(self, feeds: Feeds, plan: ProfilePlan) -> Report:
        collectors = [_COLLECTORS[kind](events) for kind, events in plan.collectors]
        return Model(self._executable).profile(_arrays(feeds), collectors, runs=plan.runs, warmup=plan.warmup)

    def call(self, function: object, arguments: Sequence[object], keep: bool) -> object:
        result = self._executable.call(_native(function), _native(tuple(arguments)))
        return self._kept(result) if keep else result

    def _kept(self, value: Value) -> object:
        if isinstance(value, tuple):
            return tuple(map(self._kept, value))
        return value if isinstance(value, Closure) else self._device.store(value, False)

    def close(self) -> None:
        self._close()


def _arrays(feeds: Feeds) -> dict[str, object]:
    return {name: value.read() if type(value) is LocalTensor else value for name, value in feeds.items()}


def _native(value: object) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_native, value))
    if isinstance(value, str):
        return Closure(value)
    return value.read() if isinstance(value, LocalTensor) else value
