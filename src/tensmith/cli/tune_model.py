"""The half of `tensmith tune` that tunes a model."""

import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import click
from rich.progress import TimeElapsedColumn

from tensmith.api.building import build
from tensmith.api.sources import Source
from tensmith.api.targets import named_device, resolve_target
from tensmith.api.tuning_records import Record, read_records, write_records
from tensmith.base.errors import InputError
from tensmith.base.progress import progress_display
from tensmith.base.target import Target
from tensmith.base.text import printable
from tensmith.cli.display import print_json, print_table
from tensmith.cli.options import Recipe
from tensmith.cli.random_inputs import complete_feeds
from tensmith.cli.remote import Remote
from tensmith.compiler.kernels.choices import Tuning
from tensmith.compiler.observer import Observer
from tensmith.runtime.signature import TensorInfo
from tensmith.tools.tuning.search import Outcome, Search
from tensmith.tools.tuning.trials import Trials, local_device

SNIFFED_BYTES = 1 << 20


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
        open_session = remote.open if remote else stack.enter_context(local_device(threads, _gpu(recipe)))
        trials = stack.enter_context(closing(Trials(open_session, partial(_feeds, given), threads)))
        options = recipe.on(trials.target).checked()
        records, others = _earlier_records(output, options.target)
        write_records(output, records, others)  # now, so that a bad path wastes no time

        def compile_with(tuning: Tuning, file: BinaryIO, observer: Observer) -> None:
            build(model, replace(options, tuning=tuning), file, observer)

        search = Search(
            compile_with, options.target, trials, records, lambda new: write_records(output, new, others)
        )
        try:
            with _progress(budget) as progress:
                return search.run(budget, progress)
        except KeyboardInterrupt:
            click.echo(printable(f"Stopped. The same command resumes from {output}"), err=True)
            raise


def _gpu(recipe: Recipe) -> str | None:
    name = named_device(recipe.device, resolve_target(recipe.target, recipe.device)).name
    return None if name == "cpu" else name


def _feeds(given: dict[str, Any], inputs: list[TensorInfo]) -> dict[str, Any]:
    named = {size for info in inputs if info.name in given for size in info.shape}
    if guessed := sorted({size for info in inputs for size in info.shape if isinstance(size, str)} - named):
        sizes = ", ".join(f"{size} = 1" for size in guessed)
        warnings.warn(f"tuning for {sizes}; for other sizes, give --shape or --inputs", stacklevel=2)
    return complete_feeds(given, inputs, {})


def _earlier_records(path: Path, target: Target) -> tuple[list[Record], list[bytes]]:
    if not path.exists() or not path.stat().st_size:
        return [], []
    with suppress(OSError), open(path, "rb") as file:  # `read_records` explains any error
        if not re.search(rb'"format".*"cpu"|"cpu".*"format"', file.read(SNIFFED_BYTES)):
            raise InputError(f"--output '{path}' holds something other than tuning records")
    return read_records(path, target)


@contextmanager
def _progress(budget: float) -> Iterator[Callable[[float, int], None]]:
    if not sys.stderr.isatty():
        yield lambda spent, count: click.echo(f"{spent:.0f} s: {_count(count, 'kernel')} improved", err=True)
        return
    with progress_display(TimeElapsedColumn()) as bar:
        task = bar.add_task("Measuring the defaults", total=budget)
        yield lambda spent, count: bar.update(
            task, completed=spent, description=f"{_count(count, 'kernel')} improved"
        )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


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
    trials = _count(outcome.trials, "trial")
    click.echo(printable(f"{gain}, after {trials}. {left}. The records are in {output}"))
