"""A weight matrix in the form that `weights=` asks for."""

from typing import Any

from numpy.typing import NDArray

from tensmith import lang
from tensmith.base.errors import UnsupportedError
from tensmith.lang.expressions import Expr

BLOCK = 32  # the input axis is best cut at multiples of this


class Matrix:
    """`stored` is `[outputs, inputs]`. `importance` is the scale of the norm that feeds it, if any."""

    def __init__(self, stored: NDArray[Any], weights: str, importance: NDArray[Any] | None = None) -> None:
        if weights != "native":
            raise UnsupportedError(f"{weights} weights are not supported")
        self._stored = lang.const(stored)

    def times(self, x: Expr) -> Expr:
        """From float32 `[..., inputs]` to `[..., outputs]`."""
        return x @ self._stored.astype("float32").T

    def rows(self, ids: Expr) -> Expr:
        """float32 `[len(ids), inputs]`."""
        return self._stored[ids].astype("float32")
