"""`tensmith bench`."""

import time
from pathlib import Path
from typing import Any

import click
import numpy as np

from tensmith.api.model import Model
from tensmith.cli import options
from tensmith.cli.arrays import read_feeds
from tensmith.cli.display import print_json, print_table, shape_text
from tensmith.cli.random_inputs import complete_feeds
from tensmith.cli.remote import Remote, open_model, remote_options

FIGURES = ("median", "iqr", "mean", "stdev", "best", "p90", "p99", "worst")


@click.command()
@options.model_argument
@options.inputs_option
@options.input_option
@options.recipe_options
@options.threads_option
@click.option("--seconds", type=click.FloatRange(min=0), default=2.0, help="How long to measure. Default: 2.")
@click.option("--repeats", type=click.IntRange(min=1), help="Take this many measurements, however long.")
@options.warmup_option
@click.option(
    "--min-repeat-ms",
    type=click.FloatRange(min=0),
    default=0.0,
    help="Make each measurement the mean of as many runs as fill this time.",
)
@click.option("--flush-cache", is_flag=True, help="Empty the CPU's caches before every run.")
@options.json_option
@remote_options
def bench(
    source: str,
    archive: Path | None,
    singles: dict[str, Path],
    recipe: options.Recipe,
    threads: int | None,
    as_json: bool,
    remote: Remote | None,
    **plan: Any,
) -> None:
    """Measure MODEL's latency.

    Inputs that you do not give are made up, and a symbolic size that nothing sets is 1. With a .tsm
    file, --shape sizes the made-up inputs.
    """
    given = read_feeds(archive, singles)
    recipe, wishes = recipe.for_made_up_inputs(source)
    start = time.perf_counter()
    with open_model(source, recipe, threads, remote) as model:
        ready_seconds = time.perf_counter() - start
        feeds = complete_feeds(given, model.inputs, wishes)
        timing = model.benchmark(feeds, **plan)
        threads = model._executable.threads if isinstance(model, Model) else model.threads
    used = {name: np.shape(value) for name, value in feeds.items()}
    figures = {f"{name}_ms": getattr(timing, f"{name}_ms") for name in FIGURES}
    if as_json:
        print_json(
            {
                **figures,
                "repeats": timing.repeats,
                "runs": timing.runs,
                "threads": threads,
                "ready_seconds": ready_seconds,
                "shapes": used,
            }
        )
        return
    print_table(((name, shape_text(shape)) for name, shape in used.items()), "Inputs")
    rows = [(name.removesuffix("_ms"), f"{value:.3f} ms") for name, value in figures.items()]
    rows += [("repeats", str(timing.repeats)), ("runs", str(timing.runs))]
    rows += [("threads", str(threads)), ("ready in", f"{ready_seconds:.2f} s")]
    print_table(rows, "Latency")
