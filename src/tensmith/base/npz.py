"""Reads and writes named arrays in NumPy's .npz format."""

import os
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tensmith.base.byte_types import BYTE_TYPES


def read_arrays(path: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        return dict(archive)


def write_arrays(file: BinaryIO, arrays: Mapping[str, NDArray[Any]]) -> None:
    """The types that the format lacks, such as bfloat16 and int4, are widened to float32 or int8."""
    # Not np.savez, which mistakes an array named "file" for its own argument.
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            storable = array
            if array.dtype.name in ("bfloat16", *BYTE_TYPES):
                storable = array.astype(np.float32 if "float" in array.dtype.name else np.int8)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, storable, allow_pickle=False)
