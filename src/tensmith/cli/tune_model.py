"""The half of `tensmith tune` that tunes a model."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from tensmith.api.building import build
from tensmith.api.sources import Source
from tensmith.api.tuning_records import Record, read_records, write_records
from tensmith.base.errors import InputError
from tensmith.base.target import Target
from tensmith.base.text import printable
from tensmith.cli.display import print_json, print_table
from tensmith.cli.made_up import complete_feeds
from tensmith.cli.options import Recipe
from tensmith.cli.remote import Remote
from tensmith.compiler.kernels.choices import Tuning
from tensmith.compiler.observer import Observer
from tensmith.tools.tuning.search import Outcome, Search
from tensmith.tools.tuning.trials import Trials, local_device


def tune_model(
    source: str,
    recipe: Recipe,
    given: dict[str, Any],
    threads: int | None,
    remote: Remote | None,
    budget: float,
    output: Path,
) -> Outcome:
    model = Source(source).read()
    with ExitStack() as stack:
        open_session = remote.open if remote else stack.enter_context(local_device(threads))
        trials = stack.enter_context(
            closing(Trials(open_session, lambda inputs: complete_feeds(given, inputs, {}), threads))
        )
        options = recipe.on(trials.target).checked()
        records, others = _earlier_records(output, options.target)
        write_records(output, records, others)  # now, so that a bad path wastes no time

        def compile_with(tuning: Tuning, file: BinaryIO, observer: Observer) -> None:
            build(model, replace(options, tuning=tuning), file, observer)

        search = Search(
            compile_with, options.target, trials, records, lambda new: write_records(output, new, others)
        )
        try:
            return search.run(budget, stack.enter_context(_progress(budget)))
        except KeyboardInterrupt:
            click.echo(printable(f"Stopped. The same command resumes from {output}"), err=True)
            raise


def _earlier_records(path: Path, target: Target) -> tuple[list[Record], list[bytes]]:
    if not path.exists() or not path.stat().st_size:
        return [], []
    with suppress(OSError), open(path, "rb") as file:  # `read_records` explains any error
        if b'"format"' not in file.read(4096):
            raise InputError(f"--output '{path}' holds something other than tuning records")
    return read_records(path, target)


@contextmanager
def _progress(budget: float) -> Iterator[Callable[[float, int], None]]:
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    with Progress(
        *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task("Measuring the defaults", total=budget)
        yield lambda spent, count: bar.update(task, completed=spent, description=f"{count} kernels improved")


def print_outcome(outcome: Outcome, output: Path, as_json: bool) -> None:
    if as_json:
        print_json({"output": str(output), **asdict(outcome)})
        return
    rows = [
        (record.name, ", ".join(map(" ".join, record.choices.items())), f"{1 / (record.ratio or 1):.2f}x")
        for record in outcome.improved
    ]
    if rows:
        print_table(rows, "Faster than the default")
    gain = f"The model is {outcome.speed_up:.2f}x as fast" if rows else "No choice beat the defaults"
    left = "Every candidate has been tried" if outcome.exhausted else "Run it again to try more"
    click.echo(printable(f"{gain}, after {outcome.trials} trials. {left}. The records are in {output}"))
