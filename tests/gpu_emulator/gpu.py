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
        _recover()
        check(cu.cuCtxPopCurrent())
        check(cu.cuDevicePrimaryCtxRelease(device))


def _recover():
    """It uses the emulator's controls only after a fault, so that other tests can run on hardware too."""
    if cu.cuCtxSynchronize() != (cu.CUresult.CUDA_SUCCESS,):
        gpu_emulator.clear_faults()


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
        cleanup.callback(_recover)
        launch(
            function,
            *(addresses.get(i, value) for i, value in enumerate(arguments)),
            shared=shared,
            **geometry,
        )
        check(cu.cuCtxSynchronize())
        return [download(address, arguments[i]) for i, address in addresses.items()]


def kernel(body):
    """A kernel of one array. %all is its address, %i the thread's index, and %own that of word %i."""
    return f""".version 8.0
.target sm_80
.address_size 64
.shared .align 128 .b8 tile[8192];
.visible .entry kernel(.param .u64 array) {{
.reg .pred %p<4>; .reg .b16 %h<4>; .reg .b32 %r<8>, %i; .reg .b64 %d<4>, %all, %own;
mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mov.u32 %r2, %tid.x; mad.lo.u32 %i, %r0, %r1, %r2;
ld.param.u64 %all, [array]; mad.wide.u32 %own, %i, 4, %all;
{body}
}}
"""
