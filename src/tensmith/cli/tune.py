"""`tensmith tune`."""

from pathlib import Path

import click

from tensmith.base.host import usable_cores
from tensmith.cli import options
from tensmith.cli.arrays import read_feeds
from tensmith.cli.remote import Remote, remote_options
from tensmith.cli.tune_collectives import tune_collectives


@click.command()
@click.argument("source", metavar="[MODEL]", required=False)
@click.option(
    "--budget",
    type=click.FloatRange(min=0),
    default=60.0,
    metavar="SECONDS",
    help="How long to search. Default: 60.",
)
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where to save. Default: the model's name with .jsonl, or collectives.json.",
)
@options.inputs_option
@options.input_option
@options.recipe_options
@options.threads_option
@click.option("--collectives", is_flag=True, help="Find the sizes at which each allreduce becomes fastest.")
@click.option(
    "--workers",
    "counts",
    type=click.IntRange(min=2),
    multiple=True,
    help="A number of workers to measure; may be repeated. Default: one for each core.",
)
@click.option(
    "--max-bytes",
    type=click.IntRange(min=256),
    default=16 << 20,
    help="The largest message to measure. Default: 16 MiB.",
)
@options.json_option
@remote_options
def tune(
    source: str | None,
    budget: float,
    output: Path | None,
    archive: Path | None,
    singles: dict[str, Path],
    recipe: options.Recipe,
    threads: int | None,
    collectives: bool,
    counts: tuple[int, ...],
    max_bytes: int,
    as_json: bool,
    remote: Remote | None,
) -> None:
    """Measure the choices for MODEL's kernels, or for collectives, and save the best."""
    if collectives == (source is not None):
        raise click.UsageError("say what to tune: either a MODEL or --collectives")
    if recipe.tuning is not None:
        raise click.UsageError("to carry on from earlier records, name their file with --output")
    if source is None:
        if remote or archive or singles or threads or recipe.first_set() or recipe.device:
            raise click.UsageError("options about a model cannot apply to --collectives")
        workers = sorted(set(counts)) or [max(usable_cores(), 2)]
        tune_collectives(workers, max_bytes, output or Path("collectives.json"), as_json)
        return
    from tensmith.cli.tune_model import print_outcome, tune_model  # imports the compiler

    output = output or Path(f"{Path(source).stem}.jsonl")
    outcome = tune_model(source, recipe, read_feeds(archive, singles), threads, remote, budget, output)
    print_outcome(outcome, output, as_json)
