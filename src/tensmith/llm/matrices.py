"""A weight matrix in the form that `weights=` asks for."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith import lang
from tensmith.lang.expressions import Expr
from tensmith.llm.quantising import Quantiser


def open_quantiser(weights: str) -> AbstractContextManager[Quantiser | None]:
    return nullcontext() if weights == "native" else Quantiser({"int8": 8, "int4": 4}[weights])


class Matrix:
    """`stored` is `[outputs, inputs]`. `gain` is the scale of the norm that feeds it, if any."""

    def __init__(
        self, stored: NDArray[Any], quantiser: Quantiser | None, gain: NDArray[Any] | None = None
    ) -> None:
        self._inputs, self._bits = stored.shape[1], quantiser.bits if quantiser else None
        if quantiser is None:
            self._parts = [lang.const(stored)]
        else:
            importance = np.ones(self._inputs, np.float32) if gain is None else np.abs(gain)
            self._parts = [*map(lang.const, quantiser(stored, importance))]

    def times(self, x: Expr) -> Expr:
        """From float32 `[..., inputs]` to `[..., outputs]`."""
        if self._bits is None:
            return lang.linear(x, *self._parts)
        return lang.linear(x, *self._parts, bits=self._bits, round_inputs=True)

    def rows(self, ids: Expr) -> Expr:
        """float32 `[len(ids), inputs]`."""
        found = [part[ids] for part in self._parts]
        if self._bits is None:
            return found[0].astype("float32")
        return lang.dequantize_blocks(*found, bits=self._bits)[:, : self._inputs]
