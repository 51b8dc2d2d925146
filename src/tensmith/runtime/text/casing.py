"""Changes case a character at a time, as C's locales do. Python's methods would turn "ß" into "SS"."""

import string
from collections.abc import Callable

_ASCII_LOCALES = ("C", "POSIX")
_DOTTED_I_LANGUAGES = ("tr", "az")


class _Cases(dict[int, str]):
    """A table for `str.translate`, filled as characters are met."""

    def __init__(self, upper: bool) -> None:
        self._upper = upper

    def __missing__(self, code: int) -> str:
        old = chr(code)
        choices = (old.upper(), old.title(), old) if self._upper else (old.lower()[0],)
        self[code] = new = next(choice for choice in choices if len(choice) == 1)
        return new


def case_changer(upper: bool, locale: str) -> Callable[[str], str]:
    """The result does not depend on which locales the machine has."""
    if locale in _ASCII_LOCALES:
        small, large = string.ascii_lowercase, string.ascii_uppercase
        letters = str.maketrans(small, large) if upper else str.maketrans(large, small)
        return lambda text: text.translate(letters)
    cases, quick = _Cases(upper), str.upper if upper else str.lower
    if locale.replace("-", "_").partition("_")[0] in _DOTTED_I_LANGUAGES:
        cases.update({ord("i"): "\u0130"} if upper else {ord("I"): "\u0131"})
        return lambda text: text.translate(cases)
    return lambda text: quick(text) if text.isascii() else text.translate(cases)
