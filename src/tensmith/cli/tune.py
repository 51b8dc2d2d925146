"""`tensmith tune`."""

from dataclasses import asdict
from pathlib import Path

import click

from tensmith.base.host import usable_cores
from tensmith.cli import options
from tensmith.cli.display import print_json, print_table


@click.command()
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
@click.option(
    "--output",
    "-o",
    type=click.Path(dir_okay=False, path_type=Path),
    default="collectives.json",
    help="Where to save the selector. Default: collectives.json.",
)
@options.json_option
def tune(collectives: bool, counts: tuple[int, ...], max_bytes: int, output: Path, as_json: bool) -> None:
    """Measure choices on this machine, and save the best."""
    if not collectives:
        raise click.UsageError("say what to tune: --collectives")
    _tune_collectives(sorted(set(counts)) or [max(usable_cores(), 2)], max_bytes, output, as_json)


def _tune_collectives(counts: list[int], max_bytes: int, output: Path, as_json: bool) -> None:
    from tensmith.base.files import atomic_write
    from tensmith.collectives import TunedSelector, tuning
    from tensmith.distributed import ProcessSession

    sizes = [tuning.SMALLEST_BYTES << i for i in range((max_bytes // tuning.SMALLEST_BYTES).bit_length())]
    times: dict[int, dict[int, dict[str, float]]] = {}
    with atomic_write(output) as file:  # first, so that a bad path wastes no time
        for count in counts:
            click.echo(f"Measuring allreduce on {count} workers", err=True)
            with ProcessSession(count) as session:
                times[count] = {size: session.call(_measure, size).value() for size in sizes}
        rows = tuple(row for count in counts for row in tuning.crossovers(count, times[count]))
        file.write(TunedSelector(rows).to_json().encode())
    if as_json:
        print_json({"output": str(output), "crossovers": list(map(asdict, rows)), "microseconds": times})
        return
    for count, by_size in times.items():
        table = [[size, *(f"{time:.1f}" for time in row.values())] for size, row in by_size.items()]
        print_table([["bytes", *by_size[sizes[0]]], *table], f"Microseconds on {count} workers")
    choices = ((f"{row.workers} workers", f"from {row.bytes} bytes", row.algorithm) for row in rows)
    print_table(choices, f"Saved in {output}")


def _measure(size: int) -> dict[str, float]:
    from tensmith.collectives.communicator import Communicator
    from tensmith.collectives.tuning import measure
    from tensmith.distributed import current_worker

    communicator = current_worker().communicator
    assert isinstance(communicator, Communicator)
    return measure(communicator, size)
