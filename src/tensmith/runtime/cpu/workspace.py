"""A run's arena, with each thread's scratch and context."""

import os

import numpy as np
from numpy.typing import NDArray

from tensmith.base.os import Mapping
from tensmith.runtime.abi import CONTEXT_SLOTS, SLOT_BYTES, Context, Register
from tensmith.runtime.memory import address_of

# An arena larger than this is given back as soon as it looks like a one-off.
LARGE_ARENA_BYTES = 32 << 20
_ONE_OFF_RATIO = 4
_LINE_PAIR_BYTES = 128  # what two threads write stays this far apart, since CPUs fetch lines in pairs
_ARENA_BYTES, _SCRATCH_BYTES = int(Register.ARENA_BYTES), int(Register.SCRATCH_BYTES)
_RANDOM = slice(Context.DRAWS, Context.ENTROPY + 1)


class Workspace:
    """Keeps the registers that describe it up to date. They are valid only while `threads` is not 0."""

    def __init__(self, registers: memoryview, scratchpad: tuple[int, int]) -> None:
        self._registers, self._scratchpad = registers, scratchpad
        self._arena: Mapping | None = None
        self._contexts: tuple[NDArray[np.int64], ...] = ()
        self.last_use: int | None = None  # the temporaries of the last run
        self.is_large = False
        self.threads = 0

    @property
    def size(self) -> int:
        return self._arena.size if self._arena else 0

    def supply(self, temporaries: int, scratch: int, threads: int) -> None:
        """Lay each thread's scratch and then the temporaries in one mapping. Failure is an `OSError`."""
        registers = self._registers
        if scratch > registers[_SCRATCH_BYTES]:
            scratch += scratch // 4  # room to grow
        elif threads == self.threads and temporaries <= registers[_ARENA_BYTES] and not self.is_large:
            return
        self.threads, scratch = 0, _whole_line_pairs(max(scratch, 0))
        needed = threads * scratch + temporaries
        if not needed <= self.size <= max(LARGE_ARENA_BYTES, _ONE_OFF_RATIO * needed):
            self.close()
            self._arena = Mapping("arenas", needed + needed // 4) if needed else None  # room to grow
            self.is_large = self.size > LARGE_ARENA_BYTES
        start = self._arena.address if self._arena else 0
        records = isolated_slots(threads * CONTEXT_SLOTS).reshape(threads, CONTEXT_SLOTS)
        records[:, Context.SCRATCH] = start + scratch * np.arange(threads)
        address, share = self._scratchpad
        records[:, Context.SCRATCHPAD] = address + share * np.arange(threads)
        records[:, Context.ERROR] = registers[Register.ERROR]
        records[:, Context.REGISTERS] = address_of(np.asarray(registers))
        records[0, _RANDOM] = self._contexts[0][0, _RANDOM] if self._contexts else (0, _entropy())
        addresses = address_of(records) + records.strides[0] * np.arange(threads)
        self._contexts, registers[Register.CONTEXTS] = (records, addresses), address_of(addresses)
        registers[Register.ARENA] = start + threads * scratch
        registers[Register.ARENA_BYTES] = self.size - threads * scratch
        registers[Register.SCRATCH_BYTES] = scratch
        self.threads = registers[Register.THREADS] = threads

    def settle(self, temporaries: int) -> None:
        """After a run that used this much, give back a large arena unless such runs are the rule."""
        usual = temporaries if self.last_use is None else min(temporaries, self.last_use)
        scratch, self.last_use = self.threads * self._registers[Register.SCRATCH_BYTES], temporaries
        if self.is_large and self.size > (_ONE_OFF_RATIO + 1) * (usual + scratch):
            self.close()

    def close(self) -> None:
        self.threads, self.is_large = 0, False
        if self._arena is not None:
            arena, self._arena = self._arena, None
            arena.close()


def isolated_slots(count: int) -> NDArray[np.int64]:
    """Slots that start a cache line, and share none with other data."""
    slots = np.zeros(count + 2 * _LINE_PAIR_BYTES // SLOT_BYTES, np.int64)
    return slots[-address_of(slots) % _LINE_PAIR_BYTES // SLOT_BYTES :][:count]


def _entropy() -> int:
    return int.from_bytes(os.urandom(8), signed=True)


def _whole_line_pairs(size: int) -> int:
    return size + -size % _LINE_PAIR_BYTES
