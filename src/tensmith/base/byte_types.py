"""Floats of 8 bits or fewer, and integers of fewer than 8. Callers hold one to a byte, as in `ml_dtypes`.

No graph has these types: compiled code sees the bytes, and `ops.byte_types` converts them.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tensmith.base.dtypes import DType


@dataclass(frozen=True, eq=False, repr=False)
class ByteType(DType):
    width: int  # the low bits of the byte that count
    mantissa: int = 0  # a float's bits after the point
    bias: int = 0
    largest: int = 0  # the code of the largest finite value
    nan: int | None = None  # 0x80 where NaN takes the place of -0
    infinity: int | None = None

    @property
    def numpy(self) -> np.dtype[Any]:
        import ml_dtypes  # slow to import, and few models need it

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
        return dtype


float8_e8m0fnu = ByteType("float8_e8m0fnu", "float", 1, 8, 0, 127, 0xFE, nan=0xFF)  # unsigned powers of two

BYTE_TYPES = {
    dtype.name: dtype
    for dtype in (
        ByteType("float8_e4m3fn", "float", 1, 8, 3, 7, 0x7E, nan=0x7F),
        ByteType("float8_e4m3fnuz", "float", 1, 8, 3, 8, 0x7F, nan=0x80),
        ByteType("float8_e5m2", "float", 1, 8, 2, 15, 0x7B, nan=0x7E, infinity=0x7C),
        ByteType("float8_e5m2fnuz", "float", 1, 8, 2, 16, 0x7F, nan=0x80),
        float8_e8m0fnu,
        ByteType("float4_e2m1fn", "float", 1, 4, 1, 1, 0x7),
        ByteType("int4", "int", 1, 4),
        ByteType("uint4", "uint", 1, 4),
        ByteType("int2", "int", 1, 2),
        ByteType("uint2", "uint", 1, 2),
    )
}
