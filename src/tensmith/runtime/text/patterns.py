"""Regular expressions. They are RE2's, whose search takes time linear in the text."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tensmith.base.errors import ModelError

# What exporters write for a word: a run of ASCII letters, digits and the like. Python's engine reads such a
# pattern as RE2 does and never backtracks in it, and finds all of a text's words in one call.
_PLAIN_RUN = re.compile(r"\[(?:a-z|A-Z|0-9|[_'])+\]\+")


def compiled(pattern: str, longest: bool = False) -> Any:
    """It matches UTF-8 bytes."""
    import re2  # few models need it

    options = re2.Options()
    options.longest_match, options.log_errors, options.never_capture = longest, False, True
    try:
        return re2.compile(pattern.encode(errors="surrogateescape"), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise ModelError(f"{pattern!r} is not a regular expression of RE2: {reason}") from None


def token_finder(pattern: str, shortest: int) -> Callable[[str], list[str]]:
    """Gives a text's longest matches from left to right, but for those under `shortest` characters."""
    if not _PLAIN_RUN.fullmatch(pattern):
        return partial(_matches, compiled(pattern, longest=True), shortest)
    find = re.compile(pattern).findall
    return find if shortest == 1 else lambda text: [token for token in find(text) if len(token) >= shortest]


def token_splitter(separators: Sequence[str], shortest: int) -> Callable[[str], list[str]]:
    """Cuts a text at each separator in turn, and drops the pieces under `shortest` characters."""
    patterns = [compiled(separator, longest=True) for separator in separators]

    def split(text: str) -> list[str]:
        tokens = [text]
        for pattern in patterns:
            tokens = [
                piece for token in tokens for piece in _pieces(pattern, token) if len(piece) >= shortest
            ]
        return tokens

    return split


def _matches(pattern: Any, shortest: int, text: str) -> list[str]:
    data, position, tokens = text.encode(), 0, []
    while position < len(data) and (match := pattern.search(data, position)):
        start, end = match.span()
        if len(token := data[start:end].decode()) >= shortest:
            tokens.append(token)
            position = end
        else:
            position = _next_character(data, start)
    return tokens


def _pieces(separator: Any, text: str) -> list[str]:
    data, position, pieces = text.encode(), 0, []
    while position < len(data) and (match := separator.search(data, position)):
        start, end = match.span()
        pieces.append(data[position:start].decode())
        position = end if end > start else _next_character(data, start)  # as in ONNX Runtime
    return [*pieces, data[position:].decode()]


def _next_character(data: bytes, position: int) -> int:
    position += 1
    while position < len(data) and data[position] & 0xC0 == 0x80:
        position += 1
    return position
