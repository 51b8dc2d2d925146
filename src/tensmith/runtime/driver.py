"""What one run needs to itself: the VM's registers, a workspace, and a heap."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.base.errors import InputError
from tensmith.base.os import function_address, spare_memory, usable_memory
from tensmith.runtime import abi
from tensmith.runtime.abi import SWEEP_POSITION, Failure, Register, Status
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.cpu.device import LoadedCode
from tensmith.runtime.cpu.pool import POOL
from tensmith.runtime.cpu.workspace import LARGE_ARENA_BYTES, Workspace, isolated_slots
from tensmith.runtime.donation import unwritable
from tensmith.runtime.failures import amount, explain, out_of_memory, shape_of, tensors_of, too_large
from tensmith.runtime.marshalling import Marshaller, Packed, Procedure
from tensmith.runtime.memory import address_of
from tensmith.runtime.requests import Callers, HostFunctions
from tensmith.runtime.signature import Shape
from tensmith.runtime.straight import Straight
from tensmith.runtime.trace import Recorder
from tensmith.runtime.values import Closure, Value

# Plain integers, which are several times faster to look up than members of an enum.
_CODE, _RESULT = int(Failure.CODE), int(abi.Value.ITEMS)
_FRAME, _HOST_FUNCTIONS, _ARENA_PEAK = map(
    int, (Register.FRAME, Register.HOST_FUNCTIONS, Register.ARENA_PEAK)
)
_HEAP_LIMIT, _POSITION, _NEEDS_MEMORY = map(
    int, (Register.HEAP_LIMIT, Register.POSITION, Status.NEEDS_MEMORY)
)

_FIRST_HEAP_BYTES = 64 << 20  # that a run may take before the host asks how much is spare


class RunState:
    def __init__(self, artifact: Artifact, code: LoadedCode) -> None:
        self._manifest, self._vm, self._sweep = artifact.manifest, code.vm, code.brief_vm
        self._registers = registers = np.frombuffer(artifact.section("registers"), np.int64).copy().data
        self._address = address_of(np.asarray(registers))
        self._failure = isolated_slots(len(Failure)).data
        self._arguments = isolated_slots(max(self._manifest["max_arguments"], 1))
        registers[Register.PROGRAM], registers[Register.WEIGHTS] = map(
            artifact.address, ("program", "weights")
        )
        registers[Register.IMAGE] = code.address
        registers[Register.POOL], registers[Register.LAUNCH] = code.pool.address, code.pool.launch
        registers[Register.ARGUMENTS] = address_of(self._arguments)
        registers[Register.ERROR] = address_of(np.asarray(self._failure))
        registers[Register.CLOCK] = function_address("clock_gettime")
        registers[Register.MALLOC], registers[Register.FREE] = map(function_address, ("malloc", "free"))
        self._workspace = Workspace(registers, code.scratchpad)
        self._recorder: Recorder | None = None
        self._packed: Packed | None = None
        self._adopted: list[NDArray[Any]] = []
        self.owns_heap = True  # not in a forked child, where another thread may have left it half changed
        # Set by `_prepare`: a straight function and input shapes for which the prologue has run.
        self._prepared: tuple[Straight, list[Shape]] | None = None
        self._body = 0
        self._outputs: list[tuple[int, Shape, np.dtype[Any]]] = []

    @property
    def arena_bytes(self) -> int:
        return self._workspace.size

    def start_trace(self, recorder: Recorder) -> None:
        self._recorder, self._registers[Register.TRACE] = recorder, recorder.address

    def end_trace(self) -> None:
        self._registers[Register.TRACE] = 0
        if (recorder := self._recorder) is not None:
            self._recorder = None
            recorder.finish(self._registers)

    def run(self, function: Straight, arrays: Sequence[NDArray[Any]], threads: int) -> list[NDArray[Any]]:
        """Run a straight function: its prologue when the shapes change, and otherwise only its calls."""
        registers = self._registers
        shapes: list[Shape] = []
        addresses = []
        for array, register in zip(arrays, function.input_registers):
            shapes.append(array.shape)
            registers[register] = address = address_of(array)
            addresses.append(address)
        if changed := (function, shapes) != self._prepared or threads != self._workspace.threads:
            self._prepare(function, shapes, threads)
        try:
            results = []
            try:
                for register, shape, dtype in self._outputs:
                    results.append(result := np.empty(shape, dtype))
                    registers[register] = address_of(result)
                if function.updates:
                    self._add_updates(function, arrays, addresses, results)
            except (MemoryError, ValueError):
                reason = "the system refused the memory"
                raise too_large(tensors_of(function.region), registers, reason) from None
            self._failure[_CODE] = 0
            if status := self._vm(self._address, self._body):
                self._serve(status, None)
            return results
        finally:
            if changed:
                self._workspace.settle(registers[function.region["arena_register"]])

    def _add_updates(
        self, function: Straight, arrays: Sequence[NDArray[Any]], addresses: list[int], results: list[Any]
    ) -> None:
        """An output that is given its input's address is updated in place. Any other starts as a copy."""
        registers, refused = self._registers, unwritable(function.updated, arrays, addresses)
        for new, old, register in function.updates:
            result, registers[register] = arrays[old], addresses[old]
            if old in refused:
                result = np.empty(result.shape, result.dtype)
                registers[register] = address_of(result)
            results.insert(new, result)

    def call(
        self,
        procedure: Procedure,
        closure: Closure,
        arguments: Sequence[Any],
        marshaller: Marshaller,
        host: HostFunctions,
        threads: int,
    ) -> Value:
        """Run a procedure. If it takes only tensors, the arguments must be dense arrays."""
        registers, workspace = self._registers, self._workspace
        packed, self._packed = self._packed, None
        if packed is None or packed.closure is not closure or not packed.refill(arguments):
            packed = marshaller.pack(procedure, (closure, *arguments))
        if threads != workspace.threads:
            self._prepared = None
            workspace.supply(0, 0, threads)
        words, lent = packed.words, packed.donate(procedure.donated) if procedure.donated else None
        registers[_FRAME], registers[_HOST_FUNCTIONS] = words.buffer_info()[0], host.address
        registers[_HEAP_LIMIT], self._failure[_CODE] = _FIRST_HEAP_BYTES, 0
        try:
            if status := self._vm(self._address, procedure.entry):
                self._serve(status, host)
            try:
                return marshaller.unpack(words[_RESULT], self._adopted, lent)
            except (MemoryError, ValueError) as error:
                raise InputError(f"the result of '{procedure.name}' is too large: {error}") from None
        finally:
            if (peak := registers[_ARENA_PEAK]) != workspace.last_use or workspace.is_large:
                workspace.settle(peak)
            self._sweep(self._address, SWEEP_POSITION)
            self._adopted.clear()
            if procedure.converters is not None:
                packed.arrays = []
                self._packed = packed

    def close(self) -> None:
        if self.owns_heap and self._registers[Register.HEAP]:  # an interrupt kept a run from sweeping
            self._sweep(self._address, SWEEP_POSITION)
        self._workspace.close()

    def _prepare(self, function: Straight, shapes: list[Shape], threads: int) -> None:
        registers, region = self._registers, function.region
        sizes = function.signature.bind(shapes)
        self._prepared = None
        for name, size in sizes.items():
            registers[region["symbols"][name]] = size
        if (status := self._vm(self._address, function.entry)) != _NEEDS_MEMORY:
            raise explain(status, self._manifest, registers, self._failure)
        self._body, self._outputs, held = registers[_POSITION], [], 0
        for register, entry, dtype in function.fresh:
            self._outputs.append((register, shape_of(entry, registers), dtype))
            held += registers[entry["bytes_register"]]
        self._supply(region, held, 0, 0, threads)
        self._prepared = function, shapes

    def _supply(
        self, region: Mapping[str, Any], held: int, temporaries: int, scratch: int, threads: int
    ) -> None:
        """Make room for `region`, and for at least this much. The run has `held` bytes elsewhere."""
        registers, self._prepared = self._registers, None
        temporaries = max(temporaries, registers[region["arena_register"]])
        scratch = max(scratch, registers[region["scratch_register"]])
        total = temporaries + threads * scratch + held
        # Linux would often grant the addresses, and kill the process when it touched them.
        if total > LARGE_ARENA_BYTES and total > (usable := usable_memory()):
            reason = f"the run needs {amount(total)}, and this process may use {amount(usable)}"
            raise too_large(tensors_of(region), registers, reason)
        try:
            self._workspace.supply(temporaries, scratch, threads)
        except OSError:
            reason = f"the system refused the run's {amount(total)}"
            raise too_large(tensors_of(region), registers, reason) from None

    def _grow_heap(self, wanted: int) -> None:
        """Grant half of what is spare at a time, since other runs and processes are taking memory too."""
        registers, spare = self._registers, spare_memory()
        if wanted >= spare or spare < _FIRST_HEAP_BYTES:
            raise out_of_memory(self._manifest, registers, f"only {amount(spare)} more is spare")
        registers[Register.HEAP_LIMIT] = registers[Register.HEAP_BYTES] + max(wanted, spare // 2)

    def _serve(self, status: int, host: HostFunctions | None) -> None:
        """Serve the VM until it is done or has failed. Python handles signals on the way."""
        registers, workspace = self._registers, self._workspace
        callers: Callers = {}
        while status != Status.DONE:
            detail = registers[Register.DETAIL]
            if status == Status.NEEDS_WORKERS:
                # If there are fewer than were asked for, the next run prepares afresh and asks again.
                workspace.threads = registers[Register.THREADS] = POOL.start(workspace.threads)
            elif status == Status.NEEDS_MEMORY:
                region = self._manifest["regions"][detail]
                outputs = sum(registers[entry["bytes_register"]] for entry in region["outputs"])
                least = registers[Register.ARENA_PEAK], registers[Register.SCRATCH_BYTES]
                self._supply(region, registers[Register.HEAP_BYTES] + outputs, *least, workspace.threads)
            elif status == Status.NEEDS_HEAP:
                self._grow_heap(registers[detail] if detail else 0)
            elif host and status == Status.REQUEST:
                host.serve(detail, self._arguments.tolist(), registers[Register.FRAME], callers)
            elif host and status == Status.HOST_FUNCTION_FAILED:
                raise host.failure(detail, self._failure[Failure.CODE])
            elif self._recorder and status in (Status.LOG_FULL, Status.CALL_STARTS, Status.CALL_ENDED):
                self._recorder.serve(status, detail)
            elif status != Status.PAUSED:
                raise explain(status, self._manifest, registers, self._failure)
            status = self._vm(self._address, registers[Register.POSITION])
