"""How far a tensor is from its reference."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith.base.errors import InputError

WORST_ELEMENTS = 5
_RTOL = {"float64": 1e-7, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
_ROUNDED_RTOL = {"fast": 5e-2, "bf16": 5e-2, "int8": 0.25}
_SENTINEL = 1e30  # masks hold numbers beyond this, which say nothing of a tensor's scale


@dataclass(frozen=True)
class Element:
    index: tuple[int, ...]
    actual: float
    expected: float


@dataclass(frozen=True)
class Difference:
    tensor: str
    shape: tuple[int, ...]
    expected_shape: tuple[int, ...]
    wrong: int  # elements beyond the tolerance; all of them if the shapes differ
    max_error: float  # infinite where only one side is finite
    rtol: float
    atol: float
    worst: tuple[Element, ...]  # of the wrong elements, the furthest beyond the tolerance first
    relative_error: float = math.inf  # the L2 norm of the errors, over that of the reference

    @property
    def ok(self) -> bool:
        return self.shape == self.expected_shape and not self.wrong

    def __str__(self) -> str:
        if self.shape != self.expected_shape:
            return f"{self.tensor!r} has shape {self.shape}, but the reference has {self.expected_shape}"
        verdict = (
            f"differs in {self.wrong:,} of {math.prod(self.shape):,} elements" if self.wrong else "agrees"
        )
        limits = f"rtol {self.rtol:.3g}, atol {self.atol:.3g}"
        return f"{self.tensor!r} {verdict}: largest error {self.max_error:.3g} ({limits})"


@dataclass(frozen=True)
class Tolerance:
    """An element is right within `atol + rtol * |expected|`. What is None follows from the tensor."""

    rtol: float | None
    atol: float | None
    precision: str = "exact"  # of the products

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
                raise InputError(f"{name} must be a finite number from 0 up, not {value!r}")

    def measure(self, name: str, actual: NDArray[Any], expected: NDArray[Any]) -> Difference:
        shapes, is_float = (actual.shape, expected.shape), actual.dtype.name in _RTOL
        usual = max(_RTOL[actual.dtype.name], _ROUNDED_RTOL.get(self.precision, 0)) if is_float else 0.0
        rtol = usual if self.rtol is None or not is_float else float(self.rtol)
        if actual.shape != expected.shape:
            return Difference(name, *shapes, actual.size, math.inf, rtol, self.atol or 0.0, ())
        actual, expected = actual.ravel(), expected.ravel()
        with np.errstate(all="ignore"):
            places = np.flatnonzero(actual != expected)  # usually few, and this keeps 64-bit integers exact
            found, wanted = actual[places].astype(np.float64), expected[places].astype(np.float64)
            error = np.abs(found - wanted) if is_float else np.maximum(np.abs(found - wanted), 1)
            error[np.isnan(error)] = math.inf
            error[np.isnan(found) & np.isnan(wanted)] = 0
            typical = _typical_size(expected)
            relative = np.linalg.norm(error) / (typical * math.sqrt(expected.size)) if error.any() else 0.0
            atol = rtol * typical if self.atol is None else float(self.atol)
            excess = error - (atol + rtol * np.abs(np.nan_to_num(wanted, posinf=0, neginf=0)))
        wrong = np.flatnonzero(excess > 0)
        worst = tuple(
            Element(tuple(map(int, np.unravel_index(at, shapes[0]))), actual[at].item(), expected[at].item())
            for at in places[wrong[np.argsort(-excess[wrong], kind="stable")[:WORST_ELEMENTS]]]
        )
        return Difference(
            name, *shapes, len(wrong), float(error.max(initial=0)), rtol, atol, worst, float(relative)
        )


def _typical_size(array: NDArray[Any]) -> float:
    """The root mean square. A sum's rounding error follows its terms' size, even where they cancel."""
    values = array.astype(np.float64)
    values = values[np.abs(values) < _SENTINEL]
    return math.sqrt(np.square(values).mean()) if values.size else 0.0
