"""Says which extra to install."""

import importlib.util

from tensmith.base.errors import UnsupportedError


def require_extra(
    packages: tuple[str, ...] = ("tokenizers", "jinja2"), extra: str = "llm", job: str = ""
) -> None:
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        job = job or ("working with text" if extra == "llm" else extra)
        raise UnsupportedError(
            f'{job} needs {" and ".join(missing)}: in a clone of Tensmith, run pip install ".[{extra}]"'
        )
