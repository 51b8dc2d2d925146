"""Compiled code reads and writes dense row-major arrays. These relate them to PyTorch's strides."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._prims_common import make_contiguous_strides_for
from torch.fx.experimental.symbolic_shapes import statically_known_true

_LARGE = 4096  # stands for a size that only data decides


def estimate(number: Any) -> int:
    """A size as it was when it was traced. Asking adds no guard."""
    hint = number.node.hint if isinstance(number, torch.SymInt) else number
    return _LARGE if hint is None else int(hint)


def are_equal(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def is_row_major(example: Any) -> bool:
    """Whether it has just the strides of a new tensor, even along axes of size 1."""
    return are_equal((*example.stride(), example.storage_offset()), (*_strides(example.shape), 0))


def dense_order(example: Any) -> tuple[int, ...] | None:
    """Its axes from the outermost in memory, or None if its elements have gaps or overlaps."""
    plain = tuple(range(example.ndim))
    for order in (plain, tuple(sorted(plain, key=lambda axis: -estimate(example.stride(axis))))):
        long = [axis for axis in order if not statically_known_true(example.shape[axis] == 1)]
        if are_equal([example.stride(axis) for axis in long], _strides([example.shape[a] for a in long])):
            return order
    return None


def fills_storage(example: Any) -> bool:
    """For a tensor that is no view. Some, such as `slice_scatter`'s, keep the gaps of their operand."""
    return dense_order(example) is not None and are_equal([example.storage_offset()], [0])


def byte_span(tensor: Any) -> int:
    """From a real tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    return int((1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride()))) * tensor.itemsize)


def restrided(tensor: Any, strides: Sequence[int], offset: int) -> Any:
    """A copy with this layout, unless elements would overlap."""
    if not tensor.numel():
        return tensor.new_empty_strided(tensor.shape, strides)
    reach = 1
    for stride, size in sorted(zip(strides, tensor.shape)):
        if size > 1 and stride < reach:
            return tensor
        reach += stride * (size - 1)
    return tensor.new_empty(offset + reach).as_strided_(tensor.shape, strides, offset).copy_(tensor)


def parts_of(tensor: Any) -> Any:
    return torch.view_as_real(tensor.resolve_conj().resolve_neg())


def from_parts(parts: Any) -> Any:
    """Unlike `view_as_complex`'s, the result is no view to autograd."""
    return parts.view(parts.dtype.to_complex()).squeeze_(-1)


def _strides(shape: Sequence[Any]) -> Any:
    return make_contiguous_strides_for(tuple(shape))
