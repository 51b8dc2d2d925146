"""Another library's tensors on a GPU, which share nothing with Tensmith's but the driver and DLPack."""

import ctypes
from contextlib import contextmanager

import numpy as np
from cuda.bindings import driver

_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def checked(result):
    assert result[0] == driver.CUresult.CUDA_SUCCESS, result
    return result[1] if len(result) > 1 else None


def fields(capsule):
    """Of a `DLTensor`: its address, its device, and its type's code and bits."""
    start = _pointer_in(capsule, b"dltensor")
    device, kind = (ctypes.c_int32 * 2).from_address(start + 8), (ctypes.c_uint8 * 2).from_address(start + 20)
    return ctypes.c_uint64.from_address(start), device, kind


class Library:
    """Its work is queued on a stream of its own, so a consumer that does not wait reads poison."""

    def __init__(self, ordinal):
        self.ordinal, self.cleanups = ordinal, []
        self.stream = checked(driver.cuStreamCreate(1))

    def tensor(self, array, view=lambda whole: whole):
        array = np.array(array)
        address = int(checked(driver.cuMemAlloc(array.nbytes + 1)))
        pinned = checked(driver.cuMemHostAlloc(array.nbytes + 1, 0))
        ctypes.memmove(pinned, array.ctypes.data, array.nbytes)
        checked(driver.cuMemcpyHtoDAsync(address, pinned, array.nbytes, self.stream))
        self.cleanups += [lambda: driver.cuMemFree(address), lambda: driver.cuMemFreeHost(pinned)]
        part = view(array)
        return Foreign(self, address + part.ctypes.data - array.ctypes.data, part)

    def read(self, producer):
        """As a consumer does."""
        capsule = producer.__dlpack__(stream=int(self.stream))
        address, device, _ = fields(capsule)
        assert tuple(device) == (2, self.ordinal)
        result = np.empty(producer.shape, producer.dtype)
        if result.size:
            checked(driver.cuMemcpyDtoHAsync(result.ctypes.data, address.value, result.nbytes, self.stream))
        checked(driver.cuStreamSynchronize(self.stream))
        return result


class Foreign:
    def __init__(self, library, address, twin):
        self.library, self.address, self.twin, self.shape, self.dtype = (
            library,
            address,
            twin,
            twin.shape,
            twin.dtype,
        )

    def __dlpack_device__(self):
        return 2, self.library.ordinal

    def __dlpack__(self, *, stream):
        event = checked(driver.cuEventCreate(0))
        checked(driver.cuEventRecord(event, self.library.stream))
        checked(driver.cuStreamWaitEvent(stream, event, 0))
        checked(driver.cuEventDestroy(event))
        is_bfloat = self.dtype.name == "bfloat16"
        capsule = (self.twin.view(np.uint16) if is_bfloat else self.twin).__dlpack__()
        address, device, kind = fields(capsule)
        address.value, device[:], kind[0] = (
            self.address,
            self.__dlpack_device__(),
            4 if is_bfloat else kind[0],
        )
        return capsule


@contextmanager
def library_on(ordinal):
    checked(driver.cuInit(0))
    device = checked(driver.cuDeviceGet(ordinal))
    checked(driver.cuCtxPushCurrent(context := checked(driver.cuDevicePrimaryCtxRetain(device))))
    library = Library(ordinal)
    try:
        yield library
        assert int(checked(driver.cuCtxGetCurrent())) == int(context)
    finally:
        checked(driver.cuCtxSynchronize())
        for cleanup in library.cleanups:
            checked(cleanup())
        checked(driver.cuStreamDestroy(library.stream))
        checked(driver.cuCtxPopCurrent())
        checked(driver.cuDevicePrimaryCtxRelease(device))
