"""The work on strings that compiled code asks of the host.

Each takes and gives arrays, those of strings with the dtype `object`. Artifacts name these functions and
their keywords, so those never change.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensmith.runtime.text import numerals, patterns
from tensmith.runtime.text.casing import case_changer
from tensmith.runtime.text.hashing import murmur3
from tensmith.runtime.text.table import object_array

Array: TypeAlias = NDArray[Any]

_START_MARK, _END_MARK = "\x02", "\x03"


def _each(function: Callable[[Any], object], x: Array, dtype: type = object) -> Array:
    return np.fromiter(map(function, x.ravel().tolist()), dtype, x.size)


def _padded(rows: Sequence[list[str]], pad: str) -> Array:
    width = max(map(len, rows), default=0)
    items = chain.from_iterable(row + [pad] * (width - len(row)) for row in rows)
    return object_array(items, len(rows) * width).reshape(len(rows), width)


def concatenate(a: Array, b: Array) -> Array:
    joined: Array = a.ravel() + b.ravel()
    return joined


def full_match(x: Array, *, pattern: str) -> Array:
    match = patterns.compiled(pattern).fullmatch
    return _each(lambda text: match(text.encode()) is not None, x, bool)


def change_case(x: Array, *, upper: bool, locale: str) -> Array:
    return _each(case_changer(upper, locale), x)


def rank(x: Array) -> Array:
    """Numbers that are in the order of the strings."""
    ranks = {text: number for number, text in enumerate(sorted(set(x.flat)))}
    return _each(ranks.__getitem__, x, np.int64)


def split(x: Array, *, delimiter: str, most: int) -> tuple[Array, Array]:
    """With no delimiter, it splits at runs of whitespace."""
    if delimiter:
        rows: list[list[str]] = [text.split(delimiter, most) if text else [] for text in x.flat]
    else:
        rows = [text.strip().split(None, most) for text in x.flat]
    return _padded(rows, ""), np.array([*map(len, rows)], np.int64)


def tokenize(
    x: Array, *, pattern: str, separators: Sequence[str], shortest: int, mark: bool, pad: str
) -> Array:
    """With no pattern and no separators, each character is a token."""
    cut: Callable[[str], list[str]] = list
    if pattern or separators:
        cut = (
            patterns.token_finder(pattern, shortest)
            if pattern
            else patterns.token_splitter(separators, shortest)
        )
    rows = [*map(cut, x.flat)]
    if mark and any(rows):
        rows = [[_START_MARK, *row, _END_MARK] for row in rows]
    return _padded(rows, pad)


def parse_floats(x: Array) -> Array:
    return _each(numerals.parse_float, x, np.float64)


def parse_integers(x: Array, *, signed: bool) -> Array:
    return _each(lambda text: numerals.parse_integer(text, signed), x, np.int64)


def format_numbers(x: Array, *, fixed: bool) -> Array:
    """A float gets eight significant digits, or if `fixed` six decimals."""
    return _each("{:f}".format if fixed else numerals.format_number, x)


def murmur_hash(x: Array, *, seed: int) -> Array:
    """Of each string's UTF-8, or of each number's bytes."""
    keys = (key.encode() if isinstance(key, str) else key.tobytes() for key in x.flat)
    return np.fromiter((murmur3(key, seed) for key in keys), np.int64, x.size)


OPERATIONS: dict[str, Callable[..., Array | tuple[Array, ...]]] = {
    "concatenate": concatenate,
    "full_match": full_match,
    "change_case": change_case,
    "rank": rank,
    "split": split,
    "tokenize": tokenize,
    "parse_floats": parse_floats,
    "parse_integers": parse_integers,
    "format_numbers": format_numbers,
    "murmur_hash": murmur_hash,
}
