"""A model's inputs and outputs as plain data for the wire, and back."""

from collections.abc import Iterable
from typing import Any

from tensmith.base.dtypes import TENSOR_DTYPES
from tensmith.runtime.signature import TensorInfo, require_common_types, require_tensors


def info_records(infos: Iterable[TensorInfo]) -> list[Any]:
    require_tensors(infos := list(infos), "a remote device")
    require_common_types(infos, "a remote device")
    return [(info.name, info.dtype.name, info.shape) for info in infos]


def infos_from(records: Iterable[Any]) -> list[TensorInfo]:
    return [TensorInfo(name, TENSOR_DTYPES[dtype].numpy, tuple(shape)) for name, dtype, shape in records]
