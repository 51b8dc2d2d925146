"""Prints results. Names come from the user's model, so they are never read as markup or as escape codes."""

import json
from collections.abc import Iterable, Sequence

import click

from tensmith.base.text import printable
from tensmith.profiling.text import aligned


def shape_text(shape: Sequence[object] | None) -> str:
    return "unknown" if shape is None else f"[{', '.join(map(str, shape))}]"


def print_table(rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Align columns without wrapping or cutting them, so that a long name can still be copied."""
    cells = [[*map(str, row)] for row in rows]
    if title:
        click.secho(title, bold=True)
    for line in aligned(cells, left=range(len(cells[0]))) if cells else ():
        click.echo(("  " if title else "") + line)


def print_programs(programs: Sequence[dict[str, str]], as_json: bool) -> None:
    """Each has a "kind", a "title" and a "text"."""
    if as_json:
        print_json({"programs": programs})
        return
    for program in programs:
        click.secho(printable(f"=== {program['kind']}: {program['title']}"), bold=True)
        click.echo("\n".join(map(printable, program["text"].expandtabs().split("\n"))))


def print_json(facts: object) -> None:
    click.echo(json.dumps(facts, indent=2))
