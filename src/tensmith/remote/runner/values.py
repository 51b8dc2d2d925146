"""Moves tensors, tuples and closures to and from the device's memory."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.backends.cpu.host.runner import Request
from tensmith.base.dtypes import TENSOR_DTYPES
from tensmith.remote.device import DeviceTensor
from tensmith.remote.runner.process import Runner
from tensmith.runtime.abi import DTYPE_NAMES, SLOT_BYTES, Kind, Value
from tensmith.runtime.conversion import Converter
from tensmith.runtime.marshalling import Marshaller, Packed, Slot
from tensmith.runtime.memory import address_of
from tensmith.runtime.values import Closure


class RunnerTensor(DeviceTensor):
    def __init__(
        self,
        runner: Runner,
        address: int,
        dtype: np.dtype[Any],
        shape: Sequence[int],
        free: Callable[[], None],
    ) -> None:
        self.address, self.dtype, self.shape = address, dtype, tuple(shape)
        self.nbytes = prod(shape) * dtype.itemsize
        self._runner, self._free = runner, free

    def read(self) -> NDArray[Any]:
        return self._runner.read(self.address, self.shape, self.dtype)

    def close(self) -> None:
        self._free()


Take = Callable[[RunnerTensor], object]


class BufferPool:
    """The tensors in the runner's heap, so that all can be freed."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._addresses: set[int] = set()

    def empty(self, dtype: np.dtype[Any], shape: Sequence[int], what: str) -> RunnerTensor:
        address = self._runner.allocate(prod(shape) * dtype.itemsize, what)
        self._addresses.add(address)
        return RunnerTensor(self._runner, address, dtype, shape, partial(self._free, address))

    def store(self, array: NDArray[Any], what: str) -> RunnerTensor:
        tensor = self.empty(array.dtype, array.shape, what)
        self._runner.write(tensor.address, array)
        return tensor

    def duplicate(self, tensor: RunnerTensor) -> RunnerTensor:
        copy = self.empty(tensor.dtype, tensor.shape, "a result")
        self._runner.tell(Request.COPY, copy.address, tensor.address, tensor.nbytes)
        return copy

    def close(self) -> None:
        for address in list(self._addresses):
            self._free(address)

    def _free(self, address: int) -> None:
        self._addresses.remove(address)
        self._runner.free(address)


class Arguments:
    """One call's arguments. `stack` owns the copies that it makes on the device.

    The runtime's own checks and conversions are applied to them. For those, a tensor that is already on
    the device has a stand-in, whose pages are never touched.
    """

    def __init__(self, runner: Runner, buffers: BufferPool, stack: ExitStack) -> None:
        self._runner, self._buffers, self._stack = runner, buffers, stack
        self._stand_ins: dict[int, tuple[NDArray[Any], RunnerTensor]] = {}

    def tensor(self, value: object, converter: Converter | None) -> object:
        """What to give `converter` for `value`."""
        if not isinstance(value, RunnerTensor):
            return value
        if converter is None or not converter.passes(value.dtype):
            return value.read()
        stand_in = np.empty(value.shape, converter.ready)
        self._stand_ins[id(stand_in)] = stand_in, value
        return stand_in

    def value(self, value: object, slot: Slot) -> object:
        if isinstance(value, tuple) and len(value) == len(slot.fields):
            return tuple(map(self.value, value, slot.fields))
        return Closure(value) if isinstance(value, str) else self.tensor(value, slot.converter)

    def address(self, array: NDArray[Any]) -> int:
        if id(array) in self._stand_ins:
            return self._stand_ins[id(array)][1].address
        tensor = self._buffers.store(array, "an input")
        self._stack.callback(tensor.close)
        return tensor.address

    def frame(self, packed: Packed) -> int:
        """Copy the values that the runtime packed, with the device's addresses in place of the host's."""
        words, base = packed.words.tolist(), packed.words.buffer_info()[0]
        copy = self._buffers.empty(np.dtype(np.int64), (len(words),), "the arguments")
        self._stack.callback(copy.close)
        for place, array in zip(packed.places, packed.arrays):
            assert words[place] == address_of(array)
            words[place] = self.address(array)
        start = 0
        while start < len(words):
            items = range(start + Value.ITEMS, start + Value.ITEMS + words[start + Value.COUNT])
            for place in items if words[start + Value.KIND] != Kind.TENSOR else ():
                if not words[place] & 1:
                    words[place] += copy.address - base
            start = items.stop
        self._runner.write_words(copy.address, words)
        return copy.address


def fetch(runner: Runner, root: int, marshaller: Marshaller, take: Take) -> Any:
    """A copy of the VM's value. Tensors outside closures go through `take`."""
    records: dict[int, list[int]] = {}
    copies: dict[int, Any] = {}

    def record(address: int) -> tuple[list[int], list[int]]:
        if address not in records:
            header = runner.read_words(address, Value.ITEMS)
            records[address] = header + runner.read_words(
                address + SLOT_BYTES * Value.ITEMS, header[Value.COUNT]
            )
        return records[address], records[address][Value.ITEMS :]

    def view(address: int) -> RunnerTensor:
        header, shape = record(address)
        dtype = TENSOR_DTYPES[DTYPE_NAMES[header[Value.TAG]]].numpy
        return RunnerTensor(runner, header[Value.DATA], dtype, shape, lambda: None)

    def whole(address: int) -> Any:
        stack = [address]  # chains of closures can be deeper than Python's stack
        while stack:
            header, items = record(stack[-1])
            inner = [] if header[Value.KIND] == Kind.TENSOR else [item for item in items if not item & 1]
            if waiting := [item for item in inner if item not in copies]:
                stack += waiting
            elif (top := stack.pop()) in copies:
                continue
            elif header[Value.KIND] == Kind.TENSOR:
                copies[top] = view(top).read()
            elif header[Value.KIND] == Kind.TUPLE:
                copies[top] = tuple(copies[item] for item in inner)
            else:
                sizes = tuple(item >> 1 & 2**63 - 1 for item in items[len(inner) :])
                name = marshaller.by_position[header[Value.TAG]].name
                copies[top] = Closure(name, tuple(copies[item] for item in inner), sizes)
        return copies[address]

    def outer(address: int) -> Any:
        header, items = record(address)
        if header[Value.KIND] == Kind.CLOSURE:
            return whole(address)
        return take(view(address)) if header[Value.KIND] == Kind.TENSOR else tuple(map(outer, items))

    return outer(root)
