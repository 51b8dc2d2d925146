"""`tensmith tracker`."""

from typing import Any

import click

from tensmith.cli import options
from tensmith.cli.display import print_json, print_table
from tensmith.cli.remote import listening_options, serve


@click.command()
@click.option("--port", type=int, help="Default: 9190. With 0, any free one.")
@listening_options
@click.option(
    "--status", metavar="HOST:PORT", help="Show this tracker's devices, holders and queues, and exit."
)
@options.json_option
def tracker(trust: dict[str, Any], listening: dict[str, Any], status: str | None, as_json: bool) -> None:
    """Keep a pool of devices, and queue the requests for them."""
    from tensmith import remote

    if status is None:
        if as_json:
            raise click.UsageError("--json needs --status")
        serve(lambda: remote.Tracker(**trust, **listening))
    elif listening:
        raise click.UsageError("--status starts no tracker, so options about listening cannot apply")
    else:
        (print_json if as_json else _print_status)(remote.status(status, **trust))


def _print_status(status: dict[str, list[dict[str, Any]]]) -> None:
    devices: list[tuple[str, ...]] = [
        (
            each["key"],
            each["address"],
            each["target"],
            "free"
            if each["holder"] is None
            else f"held by {each['holder']} for {each['held_seconds']:.0f} s",
        )
        for each in status["devices"]
    ]
    queue: list[tuple[str, ...]] = [
        (
            each["key"],
            each["client"],
            f"priority {each['priority']}",
            f"waiting for {each['waited_seconds']:.0f} s",
        )
        for each in status["queue"]
    ]
    print_table(devices or [("none",)], "Devices")
    print_table(queue or [("empty",)], "Queue")
