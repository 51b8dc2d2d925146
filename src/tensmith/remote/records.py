"""Descriptions as plain data for the wire, and back. `dataclasses.asdict` serves for the way out."""

from collections.abc import Iterable
from typing import Any

from tensmith.base.dtypes import TENSOR_DTYPES
from tensmith.base.target import Target
from tensmith.remote.wire import Fields
from tensmith.runtime.signature import TensorInfo, require_tensors


def target_from(fields: Fields) -> Target:
    values: Fields = {name: tuple(each) if isinstance(each, list) else each for name, each in fields.items()}
    return Target(**values)


def info_records(infos: Iterable[TensorInfo]) -> list[Any]:
    require_tensors(infos := list(infos), "a remote device")
    return [(info.name, info.dtype.name, info.shape) for info in infos]


def infos_from(records: Iterable[Any]) -> list[TensorInfo]:
    return [TensorInfo(name, TENSOR_DTYPES[dtype].numpy, tuple(shape)) for name, dtype, shape in records]
