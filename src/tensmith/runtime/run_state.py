"""What one run needs to itself: the VM's registers, an arena, and a context for each thread."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.base.errors import InputError
from tensmith.base.host import usable_memory
from tensmith.runtime.abi import CONTEXT_SLOTS, SLOT_BYTES, Context, Failure, Frame, Status
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.libc import function_address
from tensmith.runtime.loader import LoadedCode
from tensmith.runtime.memory import Mapping, address_of
from tensmith.runtime.pool import POOL
from tensmith.runtime.signature import Shape, Signature, shape_text
from tensmith.runtime.trace import Recorder

# An arena larger than this is given back as soon as it looks like a one-off.
_LARGE_ARENA_BYTES = 32 << 20
_SHRINK_RATIO = 4
_LINE_PAIR_BYTES = 128  # what two threads write stays this far apart, since CPUs fetch lines in pairs


class RunState:
    """Runs the prologue when the input shapes change, and otherwise only the calls."""

    def __init__(self, artifact: Artifact, code: LoadedCode, signature: Signature) -> None:
        self._manifest, self._signature, self._vm = artifact.manifest, signature, code.vm
        self._registers = registers = np.frombuffer(artifact.section("registers"), np.int64).copy().data
        self._address = address_of(np.asarray(registers))
        self._failure = _isolated_slots(len(Failure)).data
        self._arguments = _isolated_slots(self._manifest["max_arguments"])
        weights = artifact.address("weights")
        registers[Frame.PROGRAM], registers[Frame.WEIGHTS] = artifact.address("program"), weights
        registers[Frame.IMAGE], registers[Frame.ERROR] = code.address, address_of(np.asarray(self._failure))
        registers[Frame.POOL], registers[Frame.LAUNCH] = code.pool.address, code.pool.launch
        registers[Frame.CLOCK] = function_address("clock_gettime")
        registers[Frame.ARGUMENTS] = address_of(self._arguments)
        self._inputs = [
            (entry["address_register"], weights + (entry["default"] or 0))
            for entry in self._manifest["inputs"]
        ]
        self._arena: Mapping | None = None
        self._recorder: Recorder | None = None
        # The rest is set by `_prepare`, and holds for these input shapes and this many threads.
        self._shapes: list[Shape | None] | None = None
        self._threads = self._body = 0
        self._outputs: list[tuple[int, Shape, np.dtype[Any]]] = []
        self._contexts: tuple[NDArray[np.int64], ...] = ()

    @property
    def arena_bytes(self) -> int:
        return self._arena.size if self._arena else 0

    def run(self, arrays: Sequence[NDArray[Any] | None], threads: int) -> list[NDArray[Any]]:
        registers = self._registers
        shapes: list[Shape | None] = []
        for array, (register, default) in zip(arrays, self._inputs):
            shapes.append(None if array is None else array.shape)
            registers[register] = default if array is None else address_of(array)
        if shapes != self._shapes or threads != self._threads:
            self._prepare(shapes, threads)
        results = []
        for register, shape, dtype in self._outputs:
            try:
                result = np.empty(shape, dtype)
            except (MemoryError, ValueError):
                raise self._too_large("the system refused the memory") from None
            registers[register] = address_of(result)
            results.append(result)
        self._failure[Failure.CODE] = 0
        if status := self._vm(self._address, self._body):
            self._finish(status)
        return results

    def trace(
        self, arrays: Sequence[NDArray[Any] | None], threads: int, recorder: Recorder
    ) -> list[NDArray[Any]]:
        try:
            self._recorder, self._registers[Frame.TRACE] = recorder, recorder.address
            results = self.run(arrays, threads)
            recorder.finish(self._registers)
            return results
        finally:
            self._recorder, self._registers[Frame.TRACE] = None, 0

    def close(self) -> None:
        self._shapes = None
        if self._arena is not None:
            arena, self._arena = self._arena, None
            arena.close()

    def _prepare(self, shapes: list[Shape | None], threads: int) -> None:
        manifest, registers = self._manifest, self._registers
        sizes = self._signature.bind(shapes)
        self._shapes = None
        for name, size in sizes.items():
            registers[manifest["symbols"][name]] = size
        status = self._vm(self._address, 0)
        if status == Status.CHECK_FAILED:
            check = manifest["checks"][registers[Frame.DETAIL]]
            raise InputError(check["message"].format(*(registers[value] for value in check["values"])))
        if status == Status.OVERFLOW:
            raise self._overflow(sizes)
        self._body = registers[Frame.POSITION]
        self._outputs = [
            (entry["address_register"], self._shape(entry), info.dtype)
            for entry, info in zip(manifest["outputs"], self._signature.outputs)
        ]
        self._supply_memory(threads)
        self._threads = registers[Frame.THREADS] = threads
        self._shapes = shapes

    def _supply_memory(self, threads: int) -> None:
        """Lay each thread's scratch after the temporaries, in one mapping."""
        manifest, registers = self._manifest, self._registers
        temporaries = _whole_line_pairs(registers[manifest["arena_register"]])
        scratch = _whole_line_pairs(max(registers[manifest["scratch_register"]], 0))
        needed = temporaries + threads * scratch
        total = needed + sum(registers[entry["bytes_register"]] for entry in manifest["outputs"])
        # Linux would often grant the addresses, and kill the process when it touched them.
        if total > _LARGE_ARENA_BYTES and total > (usable := usable_memory()):
            raise self._too_large(
                f"the run needs {_amount(total)}, and this process may use {_amount(usable)}"
            )
        if not needed <= self.arena_bytes <= max(_LARGE_ARENA_BYTES, _SHRINK_RATIO * needed):
            self.close()
            try:
                self._arena = Mapping("arenas", needed + needed // 4) if needed else None  # room to grow
            except OSError:
                raise self._too_large(f"the system refused the run's {_amount(needed)}") from None
        arena = registers[Frame.ARENA] = self._arena.address if self._arena else 0
        records = _isolated_slots(threads * CONTEXT_SLOTS)[: threads * CONTEXT_SLOTS].reshape(threads, -1)
        records[:, Context.SCRATCH] = arena + temporaries + scratch * np.arange(threads)
        records[:, Context.ERROR], records[:, Context.FRAME] = registers[Frame.ERROR], self._address
        addresses = address_of(records) + records.strides[0] * np.arange(threads)
        self._contexts, registers[Frame.CONTEXTS] = (records, addresses), address_of(addresses)

    def _finish(self, status: int) -> None:
        """Serve the VM's requests until it is done or has failed."""
        registers = self._registers
        while status not in (Status.DONE, Status.KERNEL_FAILED):
            if status == Status.NEEDS_WORKERS:
                # If there are fewer than were asked for, the next run prepares afresh and asks again.
                self._threads = registers[Frame.THREADS] = POOL.start(self._threads)
            else:
                assert self._recorder is not None
                self._recorder.serve(status, registers[Frame.DETAIL])
            status = self._vm(self._address, registers[Frame.POSITION])
        if status == Status.KERNEL_FAILED:
            code, value, limit = (self._failure[slot] for slot in Failure)
            message = self._manifest["calls"][registers[Frame.DETAIL]]["failures"][code - 1]
            raise InputError(message.format(value=value, limit=limit))

    def _shape(self, entry: dict[str, Any]) -> Shape:
        return tuple(self._registers[register] for register in entry["shape_registers"])

    def _tensors(self) -> list[dict[str, Any]]:
        return [*self._manifest["outputs"], *self._manifest["temporaries"]]

    def _too_large(self, reason: str) -> InputError:
        largest = max(self._tensors(), key=lambda entry: self._registers[entry["bytes_register"]])
        size = _amount(self._registers[largest["bytes_register"]])
        return InputError(
            f"tensor '{largest['name']}' of shape {self._shape(largest)} ({size}) is too large to allocate: "
            f"{reason}"
        )

    def _overflow(self, sizes: dict[str, int]) -> InputError:
        # Registers are numbered in the order that they are computed, so the next size is the one at fault.
        later = (
            entry for entry in self._tensors() if entry["bytes_register"] >= self._registers[Frame.DETAIL]
        )
        entry = min(later, key=lambda entry: entry["bytes_register"], default=None)
        what = f"tensor '{entry['name']}' of shape {shape_text(entry['shape'])}" if entry else "a tensor"
        values = ", ".join(f"{name} = {size}" for name, size in sizes.items())
        return InputError(f"{what} is too large to allocate: with {values}, its size overflows 64 bits")


def _whole_line_pairs(size: int) -> int:
    return size + -size % _LINE_PAIR_BYTES


def _isolated_slots(count: int) -> NDArray[np.int64]:
    """Slots that start a cache line, and share none with other data."""
    slots = np.zeros(count + 2 * _LINE_PAIR_BYTES // SLOT_BYTES, np.int64)
    return slots[-address_of(slots) % _LINE_PAIR_BYTES // SLOT_BYTES :]


def _amount(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
