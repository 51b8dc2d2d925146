"""`tensmith server`."""

import pkgutil
from typing import Any

import click

from tensmith.cli import options
from tensmith.cli.remote import given, listening_options, serve


def _import_resources(_: click.Context, __: click.Parameter, names: tuple[str, ...]) -> dict[str, Any]:
    try:
        return {name: pkgutil.resolve_name(name) for name in names}
    except (ImportError, AttributeError, ValueError) as error:
        raise click.BadParameter(f"{error}; it must be like MODULE:FUNCTION, on Python's path") from None


@click.command()
@click.option("--port", type=int, help="Default: 9090. With 0, any free one.")
@listening_options
@click.option("--tracker", metavar="HOST:PORT", help="Register with this tracker.")
@click.option("--key", help="The kind of device to register as.")
@click.option("--advertise", metavar="HOST:PORT", help="The address that the tracker gives to clients.")
@click.option("--target", metavar="NAME", help="The device's target, or cuda for a GPU. Default: this CPU's.")
@options.device_option
@click.option("--runner", metavar="COMMAND", help="The command that reaches a device with no Python.")
@options.threads_option
@click.option("--scratchpad-kib", type=click.IntRange(min=0), metavar="N", help="The scratchpad's size.")
@click.option(
    "--resource",
    "resources",
    multiple=True,
    metavar="MODULE:FUNCTION",
    callback=_import_resources,
    help="Hold the context manager that this returns during each session. Repeatable.",
)
@click.option("--time-limit", type=float, metavar="SECONDS", help="The longest session. Default: 3600.")
@click.option("--cache-mib", type=click.IntRange(min=0), metavar="N", help="For uploads. Default: 1024.")
@click.option("--folder", metavar="FOLDER", help="Where to keep files. Default: the temporary folder.")
def server(
    trust: dict[str, Any],
    listening: dict[str, Any],
    scratchpad_kib: int | None,
    cache_mib: int | None,
    **settings: Any,
) -> None:
    """Lend a device to one session at a time. Whoever has the token can run code on it.

    To answer OpenAI clients with a model instead, use `tensmith serve`.
    """
    from tensmith.remote import Server

    sizes = given(
        scratchpad_bytes=scratchpad_kib and scratchpad_kib << 10, cache_bytes=cache_mib and cache_mib << 20
    )
    serve(lambda: Server(**trust, **listening, **sizes, **given(**settings)))
