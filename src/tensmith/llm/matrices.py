"""A weight matrix in the form that `weights=` asks for."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith import lang
from tensmith.lang.expressions import Expr
from tensmith.llm.quantising import Quantiser, column_sizes
from tensmith.ops.experts import by_expert
from tensmith.ops.linear import linear


def open_quantiser(weights: str) -> AbstractContextManager[Quantiser | None]:
    return nullcontext() if weights == "native" else Quantiser({"int8": 8, "int4": 4}[weights])


class Matrix:
    """`stored` is `[outputs, inputs]`. `gain` is the scale of the norm that feeds it, if any.

    If it is `equalised`, its columns are quantised at one size, and its inputs make up for that. A small
    column often meets large inputs, and would otherwise drown in the rounding of its neighbours.
    """

    def __init__(
        self,
        stored: NDArray[Any],
        quantiser: Quantiser | None,
        gain: NDArray[np.float32] | None = None,
        equalised: bool = False,
    ) -> None:
        self._inputs, self._bits = stored.shape[1], quantiser.bits if quantiser else None
        self._sizes = column_sizes(stored) if quantiser and equalised else None
        parts = quantiser(stored, gain, self._sizes) if quantiser else [stored]
        self._parts = [*map(lang.const, parts)]

    def times(self, x: Expr) -> Expr:
        """From float32 `[..., inputs]` to `[..., outputs]`."""
        if self._bits is None:
            return lang.apply(linear, x, *self._parts, in_order=True)
        return lang.linear(self._restored(x), *self._parts, bits=self._bits, round_inputs=True)

    def by_expert(self, x: Expr, chosen: Expr, experts: int) -> Expr:
        """As `times`, for the rows of several experts end to end. `x` may lack columns of padding."""
        if missing := self._inputs - x.shape[1]:
            x = lang.pad(x, ((0, 0), (0, missing)))
        return lang.apply(by_expert, x, chosen, *self._parts, experts=experts, bits=self._bits)

    def rows(self, ids: Expr) -> Expr:
        """float32 `[len(ids), inputs]`."""
        found = [part[ids] for part in self._parts]
        if self._bits is None:
            return found[0].astype("float32")
        return self._restored(lang.dequantize_blocks(*found, bits=self._bits)[:, : self._inputs])

    def _restored(self, x: Expr) -> Expr:
        return x if self._sizes is None else x * self._sizes
