"""A weight matrix in the form that `weights=` asks for."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
from numpy.typing import NDArray

from tensmith import lang
from tensmith.lang.expressions import Expr
from tensmith.llm.coded import Coded, Stored
from tensmith.llm.quantising import Quantiser, column_sizes
from tensmith.llm.sharding import BLOCK
from tensmith.ops.experts import expert_linear
from tensmith.ops.linear import Coding, decode_blocks, linear


def open_quantiser(weights: str) -> AbstractContextManager[Quantiser | None]:
    return nullcontext() if weights == "native" else Quantiser({"int8": 8, "int4": 4}[weights])


class Matrix:
    """`gain` is the scale of the norm that feeds it, if any.

    If it is `equalised`, its columns are quantised at one size, and its inputs make up for that. A small
    column often meets large inputs, and would otherwise drown in the rounding of its neighbours.
    """

    def __init__(
        self,
        stored: Stored,
        quantiser: Quantiser | None,
        gain: NDArray[np.float32] | None = None,
        equalised: bool = False,
    ) -> None:
        self._inputs, self._sizes = stored.shape[1], None
        # To round twice costs more than one bit saves.
        if quantiser and (not isinstance(stored, Coded) or stored.coding.bits > quantiser.bits + 1):
            floats = stored.astype(np.float32) if isinstance(stored, Coded) else stored
            self._sizes = column_sizes(floats) if equalised else None
            stored = Coded(Coding(quantiser.bits, BLOCK, rounds=True), quantiser(floats, gain, self._sizes))
        self._width, self._coding = stored.shape[1], stored.coding if isinstance(stored, Coded) else None
        self._parts = [*map(lang.const, stored.parts if isinstance(stored, Coded) else [stored])]

    def times(self, x: Expr) -> Expr:
        """From float32 `[rows, inputs]` to `[rows, outputs]`."""
        form = {"coding": self._coding} if self._coding else {"in_order": True}
        return lang.apply(linear, self._padded(self._restored(x)), *self._parts, **form)

    def by_expert(self, x: Expr, chosen: Expr, experts: int) -> Expr:
        """As `times`, for the rows of several experts end to end. `x` may lack columns of padding."""
        form = {"experts": experts, "coding": self._coding, "in_order": True}
        return lang.apply(expert_linear, self._padded(x), *self._parts, chosen, **form)

    def rows(self, ids: Expr) -> Expr:
        """float32 `[len(ids), inputs]`."""
        found = [part[ids] for part in self._parts]
        if self._coding is None:
            return found[0].astype("float32")
        return self._restored(lang.apply(decode_blocks, *found, coding=self._coding)[:, : self._inputs])

    def _padded(self, x: Expr) -> Expr:
        missing = self._width - x.shape[1]
        return lang.pad(x, ((0, 0), (0, missing))) if missing else x

    def _restored(self, x: Expr) -> Expr:
        return x if self._sizes is None else x * self._sizes
