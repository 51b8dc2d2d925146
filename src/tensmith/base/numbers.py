"""Checks of numeric arguments."""

import math
from numbers import Integral, Real

from tensmith.base.errors import InputError


def checked_count(value: object, name: str, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        span = f"of at least {least}" if most == math.inf else f"from {least:,} to {most:,}"
        raise InputError(f"{name} must be an integer {span}, not {value!r}")
    return int(value)


def checked_duration(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a finite number that is not negative, not {value!r}")
    return float(value)
