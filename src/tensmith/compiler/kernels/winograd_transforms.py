"""Winograd's minimal filtering for three taps, derived by Toom-Cook interpolation.

With `m` outputs from `m + 2` inputs `d` and the taps `g`: `y = output(input(d) * weights(g))`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.ir.expr.scalar import Expr, fma

TAPS = 3


@dataclass(frozen=True)
class Transforms:
    """Interpolates at zero, at plus and minus each of `radii`, and at infinity."""

    radii: tuple[float, ...]

    @property
    def outputs(self) -> int:
        return 2 * len(self.radii)

    @property
    def inputs(self) -> int:
        return self.outputs + TAPS - 1

    @cached_property
    def _points(self) -> list[float]:
        return [0.0, *(sign * radius for radius in self.radii for sign in (1, -1))]

    def _vanishing(self, except_at: float | None) -> list[float]:
        """The coefficients, lowest first, of the monic polynomial that is zero at the other points."""
        return [float(c) for c in np.poly([point for point in self._points if point != except_at])[::-1]]

    def weights(self) -> NDArray[Any]:
        """The matrix that transforms the taps."""
        scales = [
            np.prod([point - other for other in self._points if other != point]) for point in self._points
        ]
        return np.array(
            [*(point ** np.arange(TAPS) / scale for point, scale in zip(self._points, scales)), [0, 0, 1]]
        )

    def input(self, values: Sequence[Expr]) -> list[Expr]:
        result = [_weighted(self._vanishing(0.0), values)]
        for radius in self.radii:  # opposite points share their even and odd parts
            row = self._vanishing(radius)
            even, odd = (
                _weighted(row[::2], values[::2]),
                _weighted([c / radius for c in row[1::2]], values[1::2]),
            )
            result += [_weighted([radius, 1], [odd, even]), _weighted([-radius, 1], [odd, even])]
        return [*result, _weighted(self._vanishing(None), values)]

    def output(self, values: Sequence[Expr]) -> list[Expr]:
        pairs = list(zip(values[1:-1:2], values[2:-1:2]))
        parts = [a + b for a, b in pairs], [a - b for a, b in pairs]
        return [
            _weighted(
                [*(radius**power for radius in self.radii), power == 0, power == self.outputs - 1],
                [*parts[power % 2], values[0], values[-1]],
            )
            for power in range(self.outputs)
        ]


TWO_BY_TWO = Transforms((1.0,))
FOUR_BY_FOUR = Transforms((0.625, 1.5))  # these points round several times less than the usual 1 and 2


def _weighted(coefficients: Sequence[float], values: Sequence[Expr]) -> Expr:
    """The sum of products, in one instruction for each term after the first."""
    (first, total), *rest = sorted(
        ((c, v) for c, v in zip(coefficients, values) if c), key=lambda t: t[0] != 1
    )
    total = total if first == 1 else total * first
    for coefficient, value in rest:
        total = total + value if coefficient == 1 else fma(value, coefficient, total)
    return total
