"""A device that the server reaches through a runner."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from numpy.typing import NDArray

from tensmith.api.timing import Timing
from tensmith.backends.cpu.host.runner import Request
from tensmith.base.errors import UnsupportedError
from tensmith.profiling import Report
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
from tensmith.remote.runner.measuring import Meter
from tensmith.remote.runner.process import Runner
from tensmith.remote.runner.program import LoadedArtifact
from tensmith.remote.runner.values import BufferPool, RunnerTensor
from tensmith.remote.scratchpad import Scratchpad
from tensmith.runtime.artifact import Artifact


class RunnerDevice(Device):
    def __init__(self, settings: DeviceSettings, command: str) -> None:
        self._settings, self._command, self._target = settings, command, settings.target
        self._scratchpad = Scratchpad(settings.scratchpad_bytes)

    def resources(self) -> Sequence[tuple[str, Acquire]]:
        return [
            ("the runner", self._start),
            ("the worker threads", self._worker_threads),
            ("the buffer pool", lambda: closing(self._buffers)),
            ("the scratchpad", self._scratchpad_memory),
        ]

    def describe(self) -> Description:
        return Description(self._target, self._threads, self._scratchpad.size)

    def load(self, path: Path, threads: int | None) -> Program:
        stack = ExitStack()
        return RunnerProgram(stack.enter_context(self._loaded(path, threads)), self._meter, stack)

    def store(self, array: NDArray[Any], scratchpad: bool) -> DeviceTensor:
        if not scratchpad:
            return self._buffers.store(array, "a tensor")
        offset = self._scratchpad.reserve(array.nbytes, "a tensor")
        address, free = self._scratchpad_address + offset, partial(self._scratchpad.free, offset)
        self._runner.write(address, array)
        return RunnerTensor(self._runner, address, array.dtype, array.shape, free)

    @contextmanager
    def _start(self) -> Iterator[None]:
        target = self._target
        with closing(Runner(self._command, target.architecture)) as self._runner:
            if problem := self._runner.cpu_problem(target.features, target.vector_bytes):
                raise UnsupportedError(f"the server's target is {target.name}, but {problem}")
            self._buffers = BufferPool(self._runner)
            self._meter = Meter(self._runner, self._buffers, target, self._loaded)
            yield

    @contextmanager
    def _worker_threads(self) -> Iterator[None]:
        self._threads = self._runner.ask(Request.START_WORKERS, self._settings.threads or 0)[0]
        yield
        if self._runner.is_in_step:
            self._runner.ask(Request.STOP_WORKERS)

    @contextmanager
    def _scratchpad_memory(self) -> Iterator[None]:
        self._scratchpad_address = self._runner.allocate(self._scratchpad.size, "the scratchpad")
        yield
        self._runner.free(self._scratchpad_address)

    @contextmanager
    def _loaded(self, source: Path | BinaryIO, threads: int | None) -> Iterator[LoadedArtifact]:
        threads, tiles = min(threads or self._threads, self._threads), 0
        with ExitStack() as stack:
            artifact = stack.enter_context(closing(Artifact(source)))
            self._require_runnable(artifact)
            if share := artifact.manifest.get("scratchpad_bytes"):
                what = f"the model, with a tile for each of {threads} threads,"
                offset = self._scratchpad.reserve(share * threads, what)
                stack.callback(self._scratchpad.free, offset)
                tiles = self._scratchpad_address + offset
            yield LoadedArtifact(self._runner, self._buffers, artifact, threads, tiles, stack)

    def _require_runnable(self, artifact: Artifact) -> None:
        target, own = artifact.manifest["target"], self._target
        if target["architecture"] != own.architecture:
            problem = f"this CPU is {own.architecture}"
        else:
            problem = self._runner.cpu_problem(target["features"], target["vector_bytes"])
        if problem:
            raise UnsupportedError(
                f"{artifact.name} was compiled for {target['name']}, but {problem}; "
                f"to run it here, compile the model for the target '{own.name}'"
            )
        if names := artifact.manifest["host_functions"]:
            raise UnsupportedError(f"{artifact.name} calls '{names[0]}', which needs Python on the device")


class RunnerProgram(Program):
    def __init__(self, model: LoadedArtifact, meter: Meter, stack: ExitStack) -> None:
        self._model, self._meter, self._stack = model, meter, stack
        self.inputs, self.outputs, self.threads = model.main.inputs, model.main.outputs, model.threads
        self.functions = list(model.manifest["functions"])

    def run(self, feeds: Feeds, outputs: Sequence[str] | None, keep: bool) -> Sequence[Any]:
        everything = range(len(self.outputs))
        picks = everything if outputs is None else self._model.main.output_positions(outputs)
        with self._model.feeding(feeds) as call:
            self._model.run(call)
            value = call.result(lambda tensor: tensor)  # what was not picked never crosses the link
            results = value if isinstance(value, tuple) else (value,)
            return [self._model.taker(keep)(results[pick]) for pick in picks]

    def benchmark(self, feeds: Feeds, plan: BenchmarkPlan) -> Timing:
        with self._model.feeding(feeds) as call:
            return self._meter.benchmark(self._model, call, plan)

    def profile(self, feeds: Feeds, plan: ProfilePlan) -> Report:
        with self._model.feeding(feeds) as call:
            return self._meter.profile(self._model, call, plan)

    def call(self, function: object, arguments: Sequence[object], keep: bool) -> object:
        with self._model.calling(function, arguments) as call:
            self._model.run(call)
            return call.result(self._model.taker(keep))

    def close(self) -> None:
        self._stack.close()
