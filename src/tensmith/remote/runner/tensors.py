"""Tensors in the runner's memory."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.backends.cpu.host.runner import Command
from tensmith.remote.runner.process import Runner
from tensmith.remote.served import KeptTensor
from tensmith.runtime.conversion import DeviceTensor
from tensmith.runtime.signature import Shape


class RunnerTensor(KeptTensor, DeviceTensor):
    def __init__(
        self, runner: Runner, address: int, dtype: Any, shape: Shape, free: Callable[[], None]
    ) -> None:
        super().__init__(dtype, shape, partial(runner.read, address, shape, dtype), free)
        self.address, self.nbytes = address, prod(shape) * dtype.itemsize

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[Any]:
        return self.read()


class BufferPool:
    """The tensors in the runner's heap, so that all can be freed."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._addresses: set[int] = set()

    def empty(self, dtype: np.dtype[Any], shape: Shape, what: str | None) -> RunnerTensor:
        address = self._runner.allocate(prod(shape) * dtype.itemsize, what)
        self._addresses.add(address)
        return RunnerTensor(self._runner, address, dtype, shape, partial(self._free, address))

    def store(self, array: NDArray[Any], what: str) -> RunnerTensor:
        tensor = self.empty(array.dtype, array.shape, what)
        self._runner.write(tensor.address, array)
        return tensor

    def duplicate(self, tensor: RunnerTensor) -> RunnerTensor:
        copy = self.empty(tensor.dtype, tensor.shape, "a result")
        self._runner.tell(Command.COPY, copy.address, tensor.address, tensor.nbytes)
        return copy

    def close(self) -> None:
        for address in list(self._addresses):
            self._free(address)

    def _free(self, address: int) -> None:
        self._addresses.remove(address)
        self._runner.free(address)
