"""Exits with status 0 if this Python has every package that an extra needs, of any version."""

import re
import sys
import tomllib
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def needed(requirements: list[str]) -> set[str]:
    names = set()
    for requirement in requirements:
        if own := re.fullmatch(r"tensmith\[(.*)\]", requirement):
            names |= needed(
                [x for extra in own[1].split(",") for x in PROJECT["optional-dependencies"][extra]]
            )
        else:
            names.add(re.split(r"[^\w.-]", requirement)[0])
    return names


def is_installed(name: str) -> bool:
    """A module of that name will do, as `onnxruntime-gpu` gives `onnxruntime`."""
    return any(distributions(name=name)) or find_spec(name.replace("-", "_")) is not None


if __name__ == "__main__":
    wanted = needed([*PROJECT["dependencies"], f"tensmith[{sys.argv[1]}]"])
    if missing := sorted(name for name in wanted if not is_installed(name)):
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}")
