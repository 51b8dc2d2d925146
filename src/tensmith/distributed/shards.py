"""Reads one worker's part of a tensor in a safetensors file."""

import operator
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.base.dtypes import TENSOR_DTYPES
from tensmith.base.errors import InputError, ModelError, UnsupportedError
from tensmith.base.files import checked_path
from tensmith.collectives.calls import is_within

_PREFIXES = {"int": "I", "uint": "U", "float": "F"}
_DTYPES = {
    {"bool": "BOOL", "bfloat16": "BF16"}.get(name) or f"{_PREFIXES[dtype.kind]}{dtype.bits}": dtype
    for name, dtype in TENSOR_DTYPES.items()
}


def even_sizes(total: int, parts: int) -> list[int]:
    """Sizes that differ by at most one, the larger first."""
    return [total // parts + (part < total % parts) for part in range(parts)]


def read_shard(
    path: str | os.PathLike[str],
    name: str,
    axis: int | None,
    sizes: Sequence[int] | None,
    rank: int,
    size: int,
) -> NDArray[Any]:
    from safetensors import SafetensorError, safe_open

    path = checked_path(path)
    try:
        with safe_open(path, framework="numpy") as file:
            if name not in (names := file.keys()):
                raise ModelError(f"'{path}' has no tensor {name!r} among its {len(names)}")
            tensor = file.get_slice(name)
            if tensor.get_dtype() not in _DTYPES:
                raise UnsupportedError(f"tensor {name!r} has the unsupported type {tensor.get_dtype()}")
            dtype = _DTYPES[tensor.get_dtype()].numpy  # which also teaches NumPy bfloat16
            if axis is None:
                if sizes is not None:
                    raise InputError("sizes were given, but no axis for them to divide")
                return np.asarray(file.get_tensor(name))
            shape = list(tensor.get_shape())
            if not is_within(axis, -len(shape), len(shape) - 1):
                raise InputError(f"tensor {name!r} has shape {tuple(shape)}, and so no axis {axis!r}")
            sizes = _checked_sizes(name, shape[axis], sizes, size)
            start, shape[axis] = sum(sizes[:rank]), sizes[rank]
            if 0 in shape:  # the library refuses an empty slice at the end
                return np.empty(shape, dtype)
            whole = [slice(None)] * (axis % len(shape))
            return np.asarray(tensor[(*whole, slice(start, start + sizes[rank]))])
    except (OSError, SafetensorError) as error:
        raise ModelError(f"cannot read '{path}' as a safetensors file: {error}") from None


def _checked_sizes(name: str, total: int, sizes: Sequence[int] | None, workers: int) -> list[int]:
    if sizes is None:
        return even_sizes(total, workers)
    listed = list(sizes) if np.iterable(sizes) else []
    if (
        len(listed) != workers
        or not all(is_within(size, 0, total) for size in listed)
        or sum(listed) != total
    ):
        raise InputError(f"sizes must divide {total} slices of {name!r} among {workers} workers, not {sizes}")
    return list(map(operator.index, listed))
