"""The tensors of `OrtValue`s on a GPU. Where a function takes `gpu`, None stands for the CPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensmith.base.dtypes import TENSOR_DTYPES
from tensmith.base.errors import TensmithError
from tensmith.ort.errors import InvalidCall, Refused, raised
from tensmith.runtime.cuda import dlpack
from tensmith.runtime.cuda.gpu import call, describe_gpu
from tensmith.runtime.cuda.tensors import GpuArray, GpuTensor
from tensmith.runtime.cuda.uploading import to_gpu


class _Foreign(GpuArray):
    """The caller's memory, which may be in use on any stream."""

    def wait_for_others(self) -> None:
        call("cuCtxSynchronize")


def named_gpu(device_type: str, device_id: int) -> int | None:
    if (kind := device_type.lower()) == "cpu":
        return None
    if kind != "cuda":
        raise raised(Refused, f"the device {device_type!r} is not supported; choose 'cpu' or 'cuda'")
    if not isinstance(device_id, int | np.integer) or device_id < 0:
        raise raised(InvalidCall, f"device_id must be a GPU's number, not {device_id!r}")
    try:
        return describe_gpu(int(device_id)).ordinal
    except TensmithError as error:
        raise raised(Refused, error) from None


def gpu_of(value: object) -> int | None:
    return value.on_gpu.ordinal if isinstance(value, GpuTensor) else None


def placed(value: Any, gpu: int | None) -> Any:
    """`value`, or a copy if it is elsewhere. What is not a tensor stays with the host."""
    if not isinstance(value, np.ndarray | GpuTensor) or gpu_of(value) == gpu:
        return value
    if gpu is None:
        return np.asarray(value)
    _require_numbers(value.dtype)
    return to_gpu(np.asarray(value), gpu)


def tensor_at(gpu: int, address: int, dtype: np.dtype[Any], shape: Sequence[int]) -> GpuTensor:
    _require_numbers(dtype)
    if min(shape, default=0) < 0 or (0 not in shape and not address):
        raise raised(InvalidCall, f"a buffer cannot have the shape {[*shape]} at the address {address}")
    return GpuTensor(_Foreign(gpu, address, dtype, tuple(map(int, shape))))


def shared_tensor(producer: Any) -> GpuTensor:
    view = dlpack.borrow(producer, dlpack.DEFAULT_STREAM)
    if view.strides is not None:
        raise BufferError("on a GPU it must be contiguous")
    describe_gpu(view.ordinal)
    return GpuTensor(
        _Foreign(view.ordinal, view.address, view.dtype, view.shape, view.owner, writable=view.writable)
    )


def _require_numbers(dtype: np.dtype[Any]) -> None:
    if dtype.name not in TENSOR_DTYPES:
        raise raised(Refused, f"an OrtValue of type {dtype} cannot be on a GPU")
