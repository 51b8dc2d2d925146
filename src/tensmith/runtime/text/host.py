"""The host function that serves a program's requests for work on strings.

The VM makes room for a result before it asks for it. So an operation whose last size depends on the text
takes two requests: one does the work and gives that size, and the next, with no operation, takes the results.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from tensmith.base.errors import InputError, UnsupportedError
from tensmith.runtime.manifest import Site
from tensmith.runtime.requests import HostRequest
from tensmith.runtime.text.operations import OPERATIONS
from tensmith.runtime.text.table import StringTable

# Of the run on this thread, which serves its own requests.
TABLE: ContextVar[StringTable] = ContextVar("table")


def serve(sites: Sequence[Site], request: HostRequest) -> None:
    table, settings = TABLE.get(), request.settings
    if "operation" in settings:
        try:
            table.pending = _perform(request, table)
        except InputError as error:
            raise InputError(f"node {sites[request.site].place!r}: {error}") from None
    if settings.get("measures"):
        request.results[0][...] = table.pending[0].shape[-1]
        return
    for result, array in zip(request.results, table.pending, strict=True):
        numbers = table.encode(array.ravel().tolist()) if array.dtype == object else array
        result[...] = numbers.reshape(result.shape)


def _perform(request: HostRequest, table: StringTable) -> tuple[Any, ...]:
    settings = request.settings
    if (operation := OPERATIONS.get(settings["operation"])) is None:
        raise UnsupportedError(f"this release cannot '{settings['operation']}' strings: upgrade Tensmith")
    operands: Sequence[Any] = request.operands
    try:
        results = operation(
            *map(table.decode, operands) if settings["strings"] else operands, **settings["keywords"]
        )
    except UnicodeError as error:
        raise InputError(f"it needs valid Unicode: {error}") from None
    except MemoryError:
        raise InputError("there is not enough memory for its strings") from None
    return results if isinstance(results, tuple) else (results,)
