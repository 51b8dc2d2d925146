"""Where in the user's source something was written, for error messages."""

import linecache
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import NamedTuple

from tensmith.base.errors import ModelError, UnsupportedError

_NOT_THE_USERS = ("tensmith.lang.", "tensmith.te.", "contextlib.")


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"

    def quoted(self) -> str:
        """As in a traceback."""
        text = linecache.getline(self.file, self.line).strip()
        return f'  File "{self.file}", line {self.line}' + (f"\n    {text}" if text else "")


def caller() -> Place:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not f"{frame.f_globals.get('__name__')}.".startswith(_NOT_THE_USERS):
            return Place(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return Place("<unknown>", 0)


@contextmanager
def blame(what: object, place: Place | None = None) -> Iterator[None]:
    """Make an error inside name `what`, and quote the user's line."""
    try:
        yield
    except (ModelError, UnsupportedError) as error:
        raise type(error)(f"{what}: {error}\n{(place or caller()).quoted()}") from None
