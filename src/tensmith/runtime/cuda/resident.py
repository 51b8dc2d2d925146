"""Arrays that stay on a GPU from run to run, such as a language model's cache."""

import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from numpy.typing import DTypeLike

from tensmith.base.errors import ClosedError
from tensmith.runtime.cuda.gpu import Gpu, bindings, call, ordinal_of
from tensmith.runtime.cuda.memory import Block
from tensmith.runtime.cuda.tensors import ResidentArray


class ResidentMemory:
    """Owns its arrays. Each method returns once the GPU has done its work, since runs have other streams."""

    def __init__(self, device: str) -> None:
        with ExitStack() as stack:
            self._gpu = gpu = Gpu(ordinal_of(device))
            stack.callback(gpu.close)
            with gpu:
                flags = bindings().CUstream_flags.CU_STREAM_NON_BLOCKING.value
                self._stream = int(call("cuStreamCreate", flags))
                stack.callback(gpu.own("streams", "cuStreamDestroy", self._stream).close)
            self._owned = stack.pop_all()
        self._lock, self._is_closed = threading.Lock(), False

    def zeros(self, shape: tuple[int, ...], dtype: DTypeLike) -> ResidentArray:
        with self._working():
            block = Block(self._gpu, math.prod(shape) * np.dtype(dtype).itemsize)
            self._owned.callback(block.close)
            call("cuMemsetD8Async", block.address, 0, block.size, self._stream)
        return ResidentArray(self._gpu.ordinal, block.address, np.dtype(dtype), shape)

    def copy(self, array: ResidentArray, source: int, target: int) -> None:
        """`array[target] = array[source]`."""
        size, indices = array.nbytes // array.shape[0], range(array.shape[0])
        with self._working():
            if source != target:
                to, start = (array.address + indices[each] * size for each in (target, source))
                call("cuMemcpyDtoDAsync", to, start, size, self._stream)

    def room(self) -> int:
        with self._working():
            return int(call("cuMemGetInfo")[0])

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._owned.close()

    @contextmanager
    def _working(self) -> Iterator[None]:
        with self._lock:
            if self._is_closed:
                raise ClosedError("the model is closed")
            with self._gpu:
                yield
                call("cuStreamSynchronize", self._stream)
