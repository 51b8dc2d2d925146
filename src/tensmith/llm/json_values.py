"""Takes a caller's values as JSON would carry them."""

import json
from collections.abc import Mapping
from typing import Any

from tensmith.base.errors import InputError


def plain(value: object, name: str) -> Any:
    """A copy in JSON's types, so that a template can call no method of the caller's objects."""
    try:
        return json.loads(json.dumps(value, default=_as_dict))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{name} may hold only what JSON can: {error}") from None


def _as_dict(value: object) -> dict[object, object]:
    if not isinstance(value, Mapping):
        raise TypeError(f"one value is of type {type(value).__name__}")
    return dict(value)
