"""Element types."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """An element type. There is one instance of each, so compare them with `is`."""

    name: str
    kind: Literal["bool", "int", "uint", "float", "pointer"]
    itemsize: int

    def __repr__(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        return 8 * self.itemsize

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def is_half(self) -> bool:
        """Whether this is a 16-bit float, which is stored as it is but computed in float32."""
        return self.is_float and self.itemsize == 2

    @property
    def arithmetic(self) -> "DType":
        """The type in which values of this type are computed."""
        return float32 if self.is_half else self

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is bfloat16:
            import ml_dtypes  # slow to import, and few models need it

            dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return dtype
        return np.dtype(self.name)

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest value, which for floats are the infinities."""
        if self.is_float:
            return -np.inf, np.inf
        if self.kind == "int":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        return 0, 1 if self is boolean else (1 << self.bits) - 1


boolean = DType("bool", "bool", 1)
int8 = DType("int8", "int", 1)
int16 = DType("int16", "int", 2)
int32 = DType("int32", "int", 4)
int64 = DType("int64", "int", 8)
uint8 = DType("uint8", "uint", 1)
uint16 = DType("uint16", "uint", 2)
uint32 = DType("uint32", "uint", 4)
uint64 = DType("uint64", "uint", 8)
float16 = DType("float16", "float", 2)
bfloat16 = DType("bfloat16", "float", 2)
float32 = DType("float32", "float", 4)
float64 = DType("float64", "float", 8)
pointer = DType("pointer", "pointer", 8)  # for loop IR only: no tensor holds pointers

TENSOR_DTYPES = {
    dtype.name: dtype
    for group in (
        (boolean, int8, int16, int32, int64, uint8, uint16, uint32, uint64),
        (float16, bfloat16, float32, float64),
    )
    for dtype in group
}
