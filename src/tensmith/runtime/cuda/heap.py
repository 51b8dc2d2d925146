"""Reads and writes the tensors among a procedure's values, whose elements are on a GPU."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.runtime.abi import IMMORTAL, SLOT_BYTES, Value
from tensmith.runtime.cuda.abi import Elements
from tensmith.runtime.cuda.gpu import Gpu
from tensmith.runtime.cuda.tensors import GpuArray, Memory
from tensmith.runtime.cuda.transfers import Transfers
from tensmith.runtime.heap import Heap, type_of
from tensmith.runtime.memory import WORDS


class GpuHeap(Heap):
    """It gives NumPy arrays, unless it `keeps` results on the GPU for a run whose feeds were there."""

    def __init__(self, ordinal: int, stream: int, transfers: Transfers, keeps: bool = True) -> None:
        self._ordinal, self._stream, self._transfers, self._keeps = ordinal, stream, transfers, keeps

    @property
    def copies(self) -> Heap:
        return GpuHeap(self._ordinal, self._stream, self._transfers, keeps=False)

    def take(self, address: int, captured: bool = False) -> Any:
        start, (shape, dtype) = address // SLOT_BYTES, type_of(address)
        array = GpuArray(self._ordinal, WORDS[start + Value.DATA], dtype, shape, stream=self._stream)
        if captured or not (self._keeps and self._transfers.stays_on_gpu):
            return np.asarray(array)
        owned = start + Value.ITEMS + len(shape) + Elements.OWNED
        if WORDS[start + Value.REFERENCES] < IMMORTAL // 2 and WORDS[owned]:  # the host's have no such slot
            gpu, WORDS[owned] = Gpu(self._ordinal), 0
            array.owner = Memory(gpu, array.address)
        return self._transfers.result(array)

    def fill(self, address: int, array: NDArray[Any]) -> None:
        self._transfers.upload(WORDS[address // SLOT_BYTES + Value.DATA], array)
