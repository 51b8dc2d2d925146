"""Builds HTML and SVG. Whatever is not itself `Markup` is escaped, so a model's names stay text."""

from collections.abc import Iterable
from html import escape

from tensmith.base.text import printable


class Markup(str):
    """Text that is known to be safe HTML."""


def tag(name: str, /, *children: str | Iterable[str], **attributes: str | float | None) -> Markup:
    """In an attribute's name `_` stands for `-`, and is dropped at the end, as in `class_`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_text(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    contents = "".join(part if isinstance(part, Markup) else _text(part) for part in parts)
    return Markup(f"<{name}{pairs}>" + ("" if name in ("meta", "input") else f"{contents}</{name}>"))


def _text(value: str | float) -> str:
    return escape(printable(value)) if isinstance(value, str) else f"{value:.8g}"
