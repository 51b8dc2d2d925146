"""Runs PTX on NumPy arrays, through `cuda.bindings`."""

import contextlib
import ctypes

import numpy as np
from cuda.bindings import driver as cu

from tests import gpu_emulator

MOST_DYNAMIC_SHARED = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


class DriverError(Exception):
    pass


def check(outcome):
    result, *values = outcome
    if result != cu.CUresult.CUDA_SUCCESS:
        raise DriverError(f"{result.name} {gpu_emulator.take_message()}".strip())
    return values[0] if len(values) == 1 else values


@contextlib.contextmanager
def context(device=0):
    gpu_emulator.enable()
    check(cu.cuInit(0))
    check(cu.cuCtxPushCurrent(check(cu.cuDevicePrimaryCtxRetain(device))))
    try:
        yield
    finally:
        gpu_emulator.clear_faults()
        check(cu.cuCtxPopCurrent())
        check(cu.cuDevicePrimaryCtxRelease(device))


def upload(array):
    address = check(cu.cuMemAlloc(array.nbytes))
    check(cu.cuMemcpyHtoD(address, array.tobytes(), array.nbytes))
    return int(address)


def download(address, like):
    array = np.empty(like.shape, like.dtype)
    check(cu.cuMemcpyDtoH(array.ctypes.data, address, array.nbytes))
    return array


def launch(function, *arguments, grid=1, block=32, shared=0, stream=0):
    """An argument is an address, or a NumPy scalar."""
    values = [np.array(value, np.uint64 if type(value) is int else None) for value in arguments]
    pointers = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
    grid, block = ((*np.atleast_1d(size).tolist(), 1, 1)[:3] for size in (grid, block))
    check(cu.cuLaunchKernel(function, *grid, *block, shared, stream, ctypes.addressof(pointers), 0))


def run(ptx, *arguments, name="kernel", shared=0, **geometry):
    """Launch one kernel, and give the arrays among its arguments as it left them."""
    with context(), contextlib.ExitStack() as cleanup:
        module = check(cu.cuModuleLoadData(ptx.encode() + b"\0"))
        cleanup.callback(cu.cuModuleUnload, module)
        function = check(cu.cuModuleGetFunction(module, name.encode()))
        check(cu.cuFuncSetAttribute(function, MOST_DYNAMIC_SHARED, shared))
        addresses = {i: upload(value) for i, value in enumerate(arguments) if isinstance(value, np.ndarray)}
        for address in addresses.values():
            cleanup.callback(cu.cuMemFree, address)
        cleanup.callback(gpu_emulator.clear_faults)
        launch(
            function,
            *(addresses.get(i, value) for i, value in enumerate(arguments)),
            shared=shared,
            **geometry,
        )
        check(cu.cuCtxSynchronize())
        return [download(address, arguments[i]) for i, address in addresses.items()]
