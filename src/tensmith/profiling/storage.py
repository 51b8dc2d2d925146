"""A report as JSON, and back."""

import json
import sys
from dataclasses import asdict, is_dataclass
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from tensmith.base.errors import InputError, UnsupportedError
from tensmith.profiling.records import Profile
from tensmith.runtime.abi import MAX_THREADS

FORMAT = 1
_KIND = "tensmith-profile"
_Profile = TypeVar("_Profile", bound=Profile)
_fields = cache(get_type_hints)


def to_json(profile: Profile) -> str:
    return json.dumps({"kind": _KIND, "format": FORMAT, "outside_us": profile.outside_us, **asdict(profile)})


def from_json(text: str | bytes, kind: type[_Profile]) -> _Profile:
    try:
        facts = json.loads(text)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"a profile must be the text that Report.json() gave: {error}") from None
    if not isinstance(facts, dict) or facts.get("kind") != _KIND:
        raise InputError("this JSON is not a profile: Report.json() and `tensmith profile --json` write one")
    if (version := facts.get("format")) != FORMAT:
        raise UnsupportedError(
            f"this profile has format {version!r}, and this release reads {FORMAT}; upgrade Tensmith"
        )
    if isinstance(machine := facts.get("machine"), dict):
        machine.setdefault("device", "cpu")  # reports from before there were GPUs
    profile: _Profile = _decoded(facts, kind, "profile")
    _check_references(profile)
    return profile


def _decoded(value: Any, kind: Any, place: str) -> Any:
    """`value` as the type `kind`, which is a record or the annotation of one of its fields."""
    parts = get_args(kind)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        fields = _fields(kind).items()
        return kind(**{name: _decoded(value.get(name), part, f"{place}.{name}") for name, part in fields})
    if get_origin(kind) is tuple and isinstance(value, list):
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        if len(parts) == len(value):
            return tuple(_decoded(*pair, f"{place}[{at}]") for at, pair in enumerate(zip(value, parts)))
    if get_origin(kind) is dict and isinstance(value, dict):
        return {name: _decoded(each, parts[1], f"{place}[{name!r}]") for name, each in value.items()}
    if kind is str and isinstance(value, str):
        return value
    is_number = kind in (int, float) and type(value) in (int, kind)
    if is_number and abs(value) <= sys.float_info.max and (value >= 0 or ".metrics[" in place):
        return value
    raise _damaged(place)


def _check_references(profile: Profile) -> None:
    launches = profile.timeline.launches
    if not 0 < profile.machine.threads <= MAX_THREADS:
        raise _damaged("profile.machine.threads")
    if not profile.run_times_us:
        raise _damaged("profile.run_times_us")
    if any(launch.call >= len(profile.calls) for launch in launches):
        raise _damaged("profile.timeline.launches")
    if any(not each.first_launch <= each.last_launch < len(launches) for each in profile.timeline.buffers):
        raise _damaged("profile.timeline.buffers")


def _damaged(place: str) -> InputError:
    return InputError(f"this profile is damaged: {place} is missing or not valid")
