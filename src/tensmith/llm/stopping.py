"""Cuts streamed text at a stop string."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on, but holds back any ending that could grow into one of `strings`."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.found = False
        self._strings = strings
        self._held = ""

    def add(self, text: str) -> str:
        """The text that is now known to come before every stop string."""
        text, self._held = self._held + text, ""
        if starts := [at for string in self._strings if (at := text.find(string)) >= 0]:
            self.found = True
            return text[: min(starts)]
        safe = min((start_of_overlap(text, string) for string in self._strings), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


def start_of_overlap(text: str, string: str) -> int:
    """Where the longest ending of `text` that begins `string` starts."""
    starts = range(max(len(text) - len(string) + 1, 0), len(text))
    return next((at for at in starts if string.startswith(text[at:])), len(text))
