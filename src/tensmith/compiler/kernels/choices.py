"""The decisions of a template that affect speed alone, which are what the tuner varies."""

from collections.abc import Mapping
from typing import TypeAlias, TypeVar

T = TypeVar("T")
# For each kernel's key, the option to take at each of its choices. Keys and names are stored in users' files.
Tuning: TypeAlias = Mapping[str, Mapping[str, str]]


class Choices:
    def __init__(self, tuned: Mapping[str, str] | None = None) -> None:
        self._tuned = tuned or {}
        self.offered: dict[str, list[str]] = {}

    def among(self, name: str, options: Mapping[str, T]) -> T:
        """The tuned option if there is still such a one, and otherwise the first. Put the likeliest first."""
        self.offered[name] = list(options)
        return options.get(self._tuned.get(name, ""), next(iter(options.values())))

    def has_tuned(self, name: str) -> bool:
        return name in self._tuned

    def number(self, name: str, *options: int) -> int:
        return self.among(name, {str(option): option for option in options})
