"""Prints results. Names come from the user's model, so they are never read as markup or as escape codes."""

import json
from collections.abc import Iterable, Sequence

import click
from rich.cells import cell_len

from tensmith.base.text import printable


def shape_text(shape: Sequence[object] | None) -> str:
    return "unknown" if shape is None else f"[{', '.join(map(str, shape))}]"


def print_table(rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Align columns without wrapping or cutting them, so that a long name can still be copied."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells)]
    if title:
        click.secho(title, bold=True)
    for row in cells:
        line = "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths))
        click.echo(("  " if title else "") + line.rstrip())


def print_json(facts: object) -> None:
    click.echo(json.dumps(facts, indent=2))
