"""Reads `config.json`, and names the setting in every complaint."""

import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensmith.base.errors import ModelError, UnsupportedError

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
_LARGEST = 1e37


def read_json(path: Path) -> dict[str, Any]:
    if not os.path.isfile(path):
        raise ModelError(f"'{path.parent}' has no {path.name}")
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read '{path}': {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"'{path}' is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ModelError(f"'{path}' must hold a JSON object")
    return content


def read_if_present(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


class Config:
    """Typed access to settings. One that is absent or null has its default, or else is required."""

    def __init__(self, values: Mapping[str, Any], section: str = "", file: str = CONFIG) -> None:
        self.values, self._section, self._file = values, section, file
        self.asked: set[str] = set()

    def changed(self, **changes: Any) -> "Config":
        other = copy.copy(self)
        other.values = {**self.values, **changes}
        return other

    def with_defaults(self, **defaults: Any) -> "Config":
        """For settings that are absent. One that is null stays so."""
        return self.changed(**{**defaults, **self.values})

    def section(self, key: str) -> "Config":
        if not isinstance(values := self.get(key, {}), dict):
            raise self.malformed(key, "an object")
        return Config(values, f"{self._section}{key}.", self._file)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, least: int = 1, most: int = 1 << 31) -> int:
        value = self.get(key, default)
        if type(value) is not int or not least <= value <= most:
            raise self.malformed(key, f"a whole number from {least} to {most}")
        return value

    def number(self, key: str, default: float | None = None, above: float = 0) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not max(above, 1 / _LARGEST) < value < _LARGEST:
            raise self.malformed(key, f"a number above {above:g} that float32 can hold")
        return float(value)

    def numbers(self, key: str, count: int, default: list[int] | None = None) -> list[float]:
        values = self.get(key, default)
        is_list = isinstance(values, list) and len(values) == count
        if not is_list or not all(type(x) in (int, float) and 0 <= x < _LARGEST for x in values):
            raise self.malformed(key, f"a list of {count} numbers that are not negative")
        return [*map(float, values)]

    def flag(self, key: str, default: bool) -> bool:
        """Null is false, as it is to `transformers`."""
        value = self.values.get(key, default)
        if value not in (True, False, None):
            raise self.malformed(key, "true or false")
        return bool(value)

    def choice(self, key: str, default: str | None, choices: Mapping[str, Any]) -> Any:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.malformed(key, "a name")
        if value not in choices:
            raise self.unsupported(key, f"the choices are {', '.join(choices)}")
        return choices[value]

    def refuse(self, key: str, *harmless: object) -> None:
        """For a setting that is not implemented. Null is always harmless."""
        if self.get(key) not in (None, *harmless):
            raise self.unsupported(key)

    def malformed(self, key: str, wanted: str) -> ModelError:
        return ModelError(f"{self._file}: {self._section}{key} must be {wanted}, but is {self._shown(key)}")

    def unsupported(self, key: str, advice: str = "") -> UnsupportedError:
        message = f"{self._file}: {self._section}{key} = {self._shown(key)} is not supported"
        return UnsupportedError(f"{message}; {advice}" if advice else message)

    def _shown(self, key: str) -> str:
        text = json.dumps(self.values[key]) if key in self.values else "missing"
        return text if len(text) <= 120 else f"{text[:120]}..."
