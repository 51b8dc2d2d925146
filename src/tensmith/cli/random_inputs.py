"""Makes up the inputs that a command which only measures was not given."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.api.options import Shapes
from tensmith.base.errors import InputError
from tensmith.runtime.signature import TensorInfo, require_tensors


def complete_feeds(given: dict[str, Any], inputs: list[TensorInfo], wishes: Shapes) -> dict[str, Any]:
    """Add made-up inputs whose sizes agree with the given ones, and with `wishes`."""
    require_tensors((info for info in inputs if info.name not in given), "making up inputs")
    names = [info.name for info in inputs]
    sizes = {size: 1 for info in inputs for size in info.shape if isinstance(size, str)}
    shapes: dict[str, tuple[int, ...]] = {}
    for name, wish in wishes.items():
        if name in sizes and isinstance(wish, int):
            sizes[name] = wish
        elif name in names:
            shapes[name] = (wish,) if isinstance(wish, int) else tuple(wish)
        else:
            raise InputError(
                f"--shape names {name!r}, but the inputs are {names} and the sizes {list(sizes)}"
            )
    # As objects, so that a ragged list gets as far as `run`, which explains it.
    shapes |= {
        name: np.shape(np.array(each, object) if isinstance(each, list) else each)
        for name, each in given.items()
    }
    for info in inputs:
        sizes |= {size: n for size, n in zip(info.shape, shapes.get(info.name, ())) if isinstance(size, str)}
    feeds = dict(given)
    for info in inputs:
        if info.name not in given:
            default = tuple(sizes[size] if isinstance(size, str) else size for size in info.shape)
            feeds[info.name] = _made_up(info, shapes.get(info.name, default))
    return feeds


def _made_up(info: TensorInfo, shape: tuple[int, ...]) -> NDArray[Any]:
    try:
        if info.dtype.kind in "biu":
            return np.ones(shape, info.dtype)  # valid as a token id and as a mask
        return np.random.default_rng(0).standard_normal(shape, np.float32).astype(info.dtype, copy=False)
    except (MemoryError, ValueError):
        raise InputError(f"input {info.name!r} of shape {shape} is too large to allocate") from None
