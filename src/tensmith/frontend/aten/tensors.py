"""PyTorch's tensors as NumPy's arrays and back, through DLPack, with no copy."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensmith.base.dtypes import TENSOR_DTYPES, DType, bfloat16
from tensmith.base.errors import UnsupportedError


def dtype_of(dtype: Any) -> DType:
    name = str(dtype).removeprefix("torch.")
    if name not in TENSOR_DTYPES:
        raise UnsupportedError(f"tensors of type {name} are not supported")
    return TENSOR_DTYPES[name]


def part_dtype(dtype: Any) -> DType:
    """That of a complex type's parts, or else the type itself."""
    return dtype_of(dtype.to_real())


def array_of(tensor: Any) -> NDArray[Any]:
    """A complex tensor has its parts along one more axis. One on a GPU is copied."""
    tensor = tensor.cpu() if tensor.is_cuda else tensor
    if not tensor.is_cpu or tensor.layout is not torch.strided:
        raise UnsupportedError(
            f"only dense CPU tensors are supported, not {tensor.layout} on {tensor.device}"
        )
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    dtype, tensor = dtype_of(tensor.dtype), tensor.detach().resolve_neg()
    if dtype is bfloat16:  # NumPy's DLPack lacks it
        return np.from_dlpack(tensor.view(torch.int16)).view(dtype.numpy)
    return np.from_dlpack(tensor)


def tensor_of(array: NDArray[Any]) -> Any:
    if array.dtype.kind == "V":
        return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_dlpack(array)
