"""Puts an array on a GPU, outside any run."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.base.errors import InputError
from tensmith.runtime.cuda.gpu import OUT_OF_MEMORY, DriverError, Gpu, call, describe_gpu
from tensmith.runtime.cuda.memory import refusal
from tensmith.runtime.cuda.tensors import DEFAULT_STREAM, GpuArray, GpuTensor, Memory
from tensmith.runtime.memory import address_of


def to_gpu(array: NDArray[Any], ordinal: int) -> GpuTensor:
    """A copy, whose memory is given back with the last reference to it."""
    describe_gpu(ordinal)  # starts the driver, or says why there is no such GPU
    result, gpu = GpuArray(ordinal, 0, array.dtype, array.shape), Gpu(ordinal)
    try:
        with gpu:
            result.address = _allocate(gpu, result.nbytes) if result.nbytes else 0
    finally:
        result.owner = Memory(gpu, result.address)
    overwrite(result, array)
    return GpuTensor(result)


def overwrite(target: GpuArray, source: NDArray[Any] | GpuArray) -> None:
    """The two have one type and one size, and are not on different GPUs. This waits for the copy."""
    if not target.nbytes:
        return
    if isinstance(source, np.ndarray):  # kernels need each boolean to be 0 or 1
        source = np.asarray(source.view(np.uint8) != 0 if source.dtype == bool else source, order="C")
    gpu = Gpu(target.ordinal)
    try:
        with gpu:
            target.wait_for_others()
            if isinstance(source, GpuArray):
                source.wait_for_others()
                call("cuMemcpyDtoDAsync", target.address, source.address, target.nbytes, DEFAULT_STREAM)
            else:
                call("cuMemcpyHtoDAsync", target.address, address_of(source), target.nbytes, DEFAULT_STREAM)
            call("cuStreamSynchronize", DEFAULT_STREAM)
    finally:
        gpu.close()


def _allocate(gpu: Gpu, size: int) -> int:
    try:
        return int(call("cuMemAlloc", size))  # which `cuMemFreeAsync` can free
    except DriverError as error:
        raise InputError(str(refusal(gpu, size))) if error.code == OUT_OF_MEMORY else error from None
