"""An artifact in the device's memory. The checks, and the words for failures, are the local runtime's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith.backends.cpu.host.runner import Request
from tensmith.base.errors import InputError, UnsupportedError
from tensmith.remote.device import Feeds
from tensmith.remote.runner.process import Runner
from tensmith.remote.runner.values import Arguments, BufferPool, RunnerTensor, Take, fetch
from tensmith.runtime.abi import SLOT_BYTES, Failure, Register, Status, Value
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.failures import explain, out_of_memory, shape_of, tensors_of, too_large
from tensmith.runtime.functions import wrong_count
from tensmith.runtime.marshalling import Marshaller
from tensmith.runtime.signature import Signature, require_tensors
from tensmith.runtime.trace import Recorder, Trace
from tensmith.runtime.values import Closure

_WORD = np.dtype(np.int64)
_WORDS_A_RUN = 3  # its start, its end, and the extent of the log


@dataclass(frozen=True)
class Invocation:
    """A call whose arguments are on the device, and which can be made any number of times."""

    position: int
    frame: int
    # The last run's value. Its tensors last only as long as this, so each goes through the given function.
    result: Callable[[Take], Any]


class LoadedArtifact:
    """`stack` owns what this takes of the device. `artifact` must outlive it."""

    def __init__(
        self,
        runner: Runner,
        buffers: BufferPool,
        artifact: Artifact,
        threads: int,
        scratchpad: int,
        stack: ExitStack,
    ) -> None:
        self._runner, self._buffers, self._artifact, self.threads = runner, buffers, artifact, threads
        self.manifest = manifest = artifact.manifest
        self._marshaller = Marshaller(manifest)
        self.main = Signature(artifact)
        require_tensors((*self.main.inputs, *self.main.outputs), "a remote device")

        def send(data: Any, what: str, owner: ExitStack = stack) -> int:
            address = runner.allocate(data.nbytes, what)
            owner.callback(runner.free, address)
            runner.write(address, data)
            return address

        with ExitStack() as briefly:
            image = artifact.section("image")
            self._image = runner.obtain(
                "the code", Request.MAP_CODE, send(image, "the code", briefly), len(image)
            )
            stack.callback(runner.tell, Request.UNMAP_CODE, self._image, len(image))
            self._register_count = len(artifact.section("registers")) // SLOT_BYTES
            regions = [(each["arena_register"], each["scratch_register"]) for each in manifest["regions"]]
            code = (  # host.c's `Code`
                *(self._image, manifest["vm_entry"]),
                *(
                    send(artifact.section(name), f"the {name}")
                    for name in ("program", "weights", "registers")
                ),
                *(
                    self._register_count,
                    manifest["max_arguments"],
                    send(np.array(regions, _WORD), "the program"),
                ),
                *(scratchpad, manifest.get("scratchpad_bytes", 0)),
            )
            record = send(np.array(code, _WORD), "the program", briefly)
            self._model = runner.obtain("the model", Request.OPEN, record, threads)
        stack.callback(runner.tell, Request.CLOSE, self._model)
        self._registers = runner.ask(Request.REGISTERS, self._model)[0]

    @contextmanager
    def feeding(self, feeds: Feeds) -> Iterator[Invocation]:
        if not self.main.exists:
            raise UnsupportedError("the program has no function 'main' that takes and gives only tensors")
        with ExitStack() as stack:
            arguments = Arguments(self._runner, self._buffers, stack)
            converters = {converter.name: converter for converter in self.main.converters}
            given = {name: arguments.tensor(value, converters.get(name)) for name, value in feeds.items()}
            yield self._invocation(Closure("main"), self.main.arrays(given), arguments, stack)

    @contextmanager
    def calling(self, function: object, values: Sequence[object]) -> Iterator[Invocation]:
        closure = function if isinstance(function, Closure) else Closure(str(function))
        with ExitStack() as stack:
            yield self._invocation(closure, values, Arguments(self._runner, self._buffers, stack), stack)

    def taker(self, keep: bool) -> Take:
        return self._buffers.duplicate if keep else RunnerTensor.read

    def run(self, call: Invocation, count: int = 1) -> list[int]:
        """Each run's nanoseconds, by the device's clock."""
        return [end - start for start, end, _ in self._run(call, count, timer=0)]

    def trace(self, call: Invocation, count: int) -> list[Trace]:
        runs = self._run(call, count, self._image + self.manifest["timer_entry"])
        ends = [extent // SLOT_BYTES for *_, extent in runs]
        log = self._runner.read(self._runner.ask(Request.LOG, self._model)[0], (ends[-1],), _WORD)
        registers = self._read_registers()
        return [
            Trace(None, start, end, self.threads, Recorder.replay(self.manifest, part, registers))
            for (start, end, _), part in zip(runs, np.split(log, ends))
        ]

    def _run(self, call: Invocation, count: int, timer: int) -> list[list[int]]:
        with closing(self._buffers.empty(_WORD, (count, _WORDS_A_RUN), "the timings")) as times:
            operands = call.position, call.frame, count, timer, times.address
            self._require_done(*self._runner.ask(Request.RUN, self._model, *operands))
            runs: list[list[int]] = times.read().tolist()
            return runs

    def _invocation(
        self, closure: Closure, values: Sequence[object], arguments: Arguments, stack: ExitStack
    ) -> Invocation:
        name = closure.function
        entry = self.manifest["functions"].get(name, {})
        if "straight" in entry and not (closure.captures or closure.sizes):
            return self._straight(name, values, arguments, stack)
        if "procedure" not in entry:
            raise InputError(f"the program has no function '{name}'")
        procedure = self._marshaller.procedures[name]
        slots = procedure.slots[1:]
        if len(values) != len(slots):
            raise wrong_count(name, [slot.name for slot in slots], values)
        frame = arguments.frame(
            self._marshaller.pack(procedure, (closure, *map(arguments.value, values, slots)))
        )
        first_item = frame + SLOT_BYTES * Value.ITEMS
        stack.callback(self._runner.tell, Request.SWEEP, self._model)

        def result(take: Take) -> Any:
            return fetch(self._runner, self._runner.read_words(first_item, 1)[0], self._marshaller, take)

        return Invocation(procedure.entry, frame, result)

    def _straight(
        self, name: str, values: Sequence[object], arguments: Arguments, stack: ExitStack
    ) -> Invocation:
        signature = self.main if name == "main" else Signature(self._artifact, name)
        converters, straight = signature.converters, self.manifest["functions"][name]["straight"]
        if len(values) != len(converters):
            raise wrong_count(name, [converter.name for converter in converters], values)
        arrays = [each.dense(arguments.tensor(value, each)) for each, value in zip(converters, values)]
        region = self.manifest["regions"][straight["region"]]
        for symbol, size in signature.bind([array.shape for array in arrays]).items():
            self._set(region["symbols"][symbol], size)
        self._require_done(*self._runner.ask(Request.PREPARE, self._model, straight["entry"]))
        registers = self._read_registers()
        for register, array in zip(straight["input_registers"], arrays):
            self._set(register, arguments.address(array))
        outputs: list[RunnerTensor] = []
        for register, entry, info in zip(straight["output_registers"], region["outputs"], signature.outputs):
            outputs.append(
                self._buffers.empty(info.dtype, shape_of(entry, registers), f"output '{info.name}'")
            )
            stack.callback(outputs[-1].close)
            self._set(register, outputs[-1].address)

        def result(take: Take) -> Any:
            results = tuple(map(take, outputs))
            return results[0] if len(results) == 1 else results

        return Invocation(registers[Register.POSITION], 0, result)

    def _set(self, register: int, value: int) -> None:
        self._runner.write_words(self._registers + SLOT_BYTES * register, [value])

    def _read_registers(self) -> list[int]:
        return self._runner.read_words(self._registers, self._register_count)

    def _require_done(self, status: int, refusal: str) -> None:
        if status == Status.DONE:
            return
        registers = self._read_registers()
        if status == Status.NEEDS_MEMORY and (
            tensors := tensors_of(self.manifest["regions"][registers[Register.DETAIL]])
        ):
            raise too_large(tensors, registers, refusal)
        if refusal:
            raise InputError(f"the device is out of memory: {refusal}")
        if status == Status.NEEDS_HEAP:
            raise out_of_memory(self.manifest, registers, "the device has no more to spare")
        failure = self._runner.read_words(self._runner.ask(Request.FAILURE, self._model)[0], len(Failure))
        raise explain(status, self.manifest, registers, failure)
