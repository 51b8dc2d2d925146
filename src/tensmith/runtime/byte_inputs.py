"""Takes what a caller passes for an input of a `ByteType` to the bytes that generated code reads."""

from typing import Any

import numpy as np

from tensmith.base.byte_types import ByteType
from tensmith.base.dtypes import float64, int64, uint8
from tensmith.base.errors import InputError
from tensmith.runtime.conversion import Converter, convert


class ByteConverter(Converter):
    """As for any other type, floats may be rounded, but nothing else is lost."""

    def __init__(self, name: str, form: ByteType) -> None:
        super().__init__(name, uint8)
        self._form, self._wanted = form, form.numpy

    def dense(self, value: object) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype == self._wanted:
            return np.asarray(value, order="C").view(np.uint8)
        wide = convert(self.name, value, float64 if self._form.is_float else int64)
        with np.errstate(all="ignore"):
            result = wide.astype(self._wanted)
        back = result.astype(wide.dtype)
        lost = (back != wide) & ~(np.isnan(back) & np.isnan(wide))
        if self._form.is_float:
            largest = float(np.uint8(self._form.largest).view(self._wanted))
            lost &= ~((abs(wide) <= largest) & np.isfinite(back))
        if lost.any():
            position = tuple(map(int, np.unravel_index(lost.argmax(), lost.shape)))
            raise InputError(
                f"input '{self.name}' must be {self._form}, which cannot hold the value {wide[position]} "
                f"at index {position}"
            )
        return result.view(np.uint8)
