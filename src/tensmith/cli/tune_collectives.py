"""The half of `tensmith tune` that tunes collectives."""

from dataclasses import asdict
from pathlib import Path

import click

from tensmith.cli.display import print_json, print_table


def tune_collectives(counts: list[int], max_bytes: int, output: Path, as_json: bool) -> None:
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
