"""The sizes that the user pins through `shapes`."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from tensmith.base.errors import InputError

Pins: TypeAlias = Mapping[str, int | Sequence[int]]
Declared: TypeAlias = tuple[int | str, ...]


def pinned_sizes(shapes: Mapping[str, Declared | None], pins: Pins) -> dict[str, int]:
    symbols = dict.fromkeys(
        size for shape in shapes.values() for size in shape or () if isinstance(size, str)
    )
    pinned: dict[str, int] = {}
    pinned_by: dict[str, str] = {}
    for name, pin in pins.items():
        if name in symbols and not (name in shapes and isinstance(pin, Sequence)):
            found = [(name, _size(name, pin))]
        elif name in shapes:
            found = _match(name, shapes[name], pinned_shape(name, pin))
        else:
            raise InputError(
                f"shapes names {name!r}, which is neither an input ({', '.join(shapes)}) "
                f"nor a symbolic size ({', '.join(symbols) or 'there are none'})"
            )
        for size, value in found:
            pinned_by.setdefault(size, name)
            if pinned.setdefault(size, value) != value:
                raise InputError(
                    f"shapes sets {size} = {pinned[size]} through {pinned_by[size]!r}, "
                    f"but {size} = {value} through {name!r}"
                )
    return pinned


def _match(name: str, declared: Declared | None, shape: tuple[int, ...]) -> list[tuple[str, int]]:
    if declared is None:
        return []
    if len(declared) != len(shape):
        raise InputError(
            f"shapes gives input {name!r} the shape {shape}, but it has {len(declared)} axes: {declared}"
        )
    for axis, (size, value) in enumerate(zip(declared, shape)):
        if isinstance(size, int) and size != value:
            raise InputError(
                f"shapes gives input {name!r} the shape {shape}, but the model fixes axis {axis} at {size}: "
                "export the model again with that axis dynamic"
            )
    return [(size, value) for size, value in zip(declared, shape) if isinstance(size, str)]


def pinned_shape(name: str, pin: Any) -> tuple[int, ...]:
    try:
        return tuple(_size(name, size) for size in pin)
    except TypeError:
        raise InputError(f"shapes must give input {name!r} a sequence of sizes, not {pin!r}") from None


def _size(name: str, pin: Any) -> int:
    try:
        size = operator.index(pin)
    except TypeError:
        size = -1
    if not 0 <= size < 1 << 63:
        raise InputError(f"shapes gives {name!r} the size {pin!r}, which is not a whole number from 0 up")
    return size
