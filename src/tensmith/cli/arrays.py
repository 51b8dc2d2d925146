"""Reads inputs from files, and checks the name of the outputs' file."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensmith.base.errors import InputError
from tensmith.base.npz import read_arrays
from tensmith.runtime.conversion import FloatName


def _read_npy(path: Path) -> Any:
    with path.open("rb") as file:
        return np.lib.format.read_array(file, allow_pickle=False)


def _read_json(path: Path) -> Any:
    """From bytes, `loads` finds the encoding and skips a byte-order mark."""
    return _with_float_names(json.loads(path.read_bytes(), object_pairs_hook=_distinct))


def _with_float_names(value: Any) -> Any:
    """Marks what `--json` writes where JSON has no number."""
    if isinstance(value, list):
        return [item if isinstance(item, int | float) else _with_float_names(item) for item in value]
    if isinstance(value, dict):
        return {name: _with_float_names(item) for name, item in value.items()}
    return FloatName(value) if value in ("nan", "inf", "-inf") else value


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).items():
        if count > 1:
            raise ValueError(f"{name!r} is given twice")
    return dict(pairs)


def _read_tensor_proto(path: Path) -> Any:
    import onnx

    return onnx.numpy_helper.to_array(onnx.TensorProto.FromString(path.read_bytes()), str(path.parent))


_ONE_ARRAY = {".npy": _read_npy, ".pb": _read_tensor_proto, ".json": _read_json}
_NAMED_ARRAYS = {".npz": read_arrays, ".json": _read_json}


def _read(path: Path, option: str, readers: Mapping[str, Callable[[Path], Any]]) -> Any:
    suffix = path.suffix.lower()
    if suffix not in readers:
        raise InputError(f"cannot read '{path}': {option} takes a {' or '.join(readers)} file")
    try:
        return readers[suffix](path)
    except OSError as error:
        raise InputError(f"cannot read '{path}': {error.strerror or error}") from error
    except Exception as error:  # each parser has errors of its own
        raise InputError(f"'{path}' is not a valid {suffix} file: {error}") from error


def read_feeds(archive: Path | None, singles: Mapping[str, Path]) -> dict[str, Any]:
    """The arrays of `--inputs`, with those of `--input` laid over them."""
    feeds = _read(archive, "--inputs", _NAMED_ARRAYS) if archive else {}
    if not isinstance(feeds, dict):
        raise InputError(f"'{archive}' must hold a JSON object that maps input names to arrays")
    return feeds | {name: _read(file, "--input", _ONE_ARRAY) for name, file in singles.items()}


def refuse_other_formats(output: Path) -> None:
    """An archive under the name of another format would only fail later, in whatever reads it."""
    if output.suffix.lower() in _ONE_ARRAY:
        raise InputError(f"cannot write '{output}': --output writes an .npz file; --json prints JSON")
