"""The `options` of `torch.compile`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensmith.api.options import Options, checked_options
from tensmith.base.errors import InputError
from tensmith.runtime.cpu.pool import checked_threads

_DEFAULTS = {
    "precision": "exact",
    "tuning": None,
    "threads": None,
    "check_weights": "contents",
    "fallback": True,
}


@dataclass(frozen=True)
class Settings:
    options: Options
    threads: int | None
    reads_contents: bool  # of packed weights, at each call
    rounds_weights: bool
    fallback: bool
    device: str = "cpu"  # or such as "cuda:0"


def checked_settings(options: Mapping[str, Any], device: str = "cpu") -> Settings:
    given: dict[str, Any] = {**_DEFAULTS, **options}
    if unknown := given.keys() - _DEFAULTS.keys():
        raise InputError(f"unknown options {sorted(unknown)}; choose from {', '.join(_DEFAULTS)}")
    if (check := given["check_weights"]) not in ("contents", "version"):
        raise InputError(f"check_weights must be 'contents' or 'version', not {check!r}")
    if not isinstance(fallback := given["fallback"], bool):
        raise InputError(f"fallback must be True or False, not {fallback!r}")
    target = "host" if device == "cpu" else "cuda"
    return Settings(
        checked_options(None, target, given["precision"], given["tuning"], device=device),
        checked_threads(given["threads"]),
        check == "contents",
        given["precision"] != "exact",
        fallback,
        device,
    )
