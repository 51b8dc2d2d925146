"""Numbers as text, and back. Like ONNX Runtime, it reads the number that a string starts with."""

import math
import re

from tensmith.base.errors import InputError

_FLAGS = re.ASCII | re.IGNORECASE
_INTEGER = re.compile(r"\s*+([+-]?)(?=\d)0*+(\d*+)", _FLAGS)
_HEXADECIMAL = re.compile(r"\s*+[+-]?0x(?=\.?[\da-f])[\da-f]*+\.?[\da-f]*+(?:p[+-]?\d++)?", _FLAGS)
_DECIMAL = re.compile(r"\s*+[+-]?(?:(?=\.?\d)\d*+\.?\d*+(?:e[+-]?\d++)?|(inf|nan))", _FLAGS)
_MOST_DIGITS, _MOST_SHOWN = 20, 40


def parse_integer(text: str, signed: bool) -> int:
    """As an int64. An unsigned number wraps into that."""
    if not (match := _INTEGER.match(text)):
        raise InputError(f"{_shown(text)} is not an integer")
    sign, digits = match.groups()
    if len(digits) <= _MOST_DIGITS:
        value = int(f"{sign}0{digits}")
        if -(2**63) <= value < 2**63 if signed else abs(value) < 2**64:
            return (value + 2**63) % 2**64 - 2**63
    raise InputError(f"{_shown(text)} does not fit 64 bits")


def parse_float(text: str) -> float:
    if match := _HEXADECIMAL.match(text):
        try:
            return float.fromhex(match[0])
        except OverflowError:
            raise InputError(f"{_shown(text)} does not fit float64") from None
    if not (match := _DECIMAL.match(text)):
        raise InputError(f"{_shown(text)} is not a number")
    if math.isinf(value := float(match[0])) and not match[1]:
        raise InputError(f"{_shown(text)} does not fit float64")
    return value


def format_number(value: float) -> str:
    if isinstance(value, int):
        return f"{value:d}"
    return f"{value:.8g}" if math.isfinite(value) else "NaN" if math.isnan(value) else f"{value:F}"


def _shown(text: str) -> str:
    return repr(text[:_MOST_SHOWN]) + "..." * (len(text) > _MOST_SHOWN)
