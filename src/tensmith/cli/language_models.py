"""The options that load a language model, which `generate` and `serve` share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tensmith.cli import options
from tensmith.llm.checkpoint import locate_adapter
from tensmith.llm.engine import WEIGHTS, Engine, open_engine

if TYPE_CHECKING:
    from tensmith.compiler.observer import Observer

_OPTIONS = (
    click.option(
        "--adapter", metavar="FOLDER", help="A LoRA adapter's folder or name, to merge into the weights."
    ),
    click.option(
        "--weights",
        type=click.Choice(WEIGHTS),
        default="native",
        help="As stored (the default), or quantised.",
    ),
    click.option("--workers", type=click.IntRange(min=1), default=1, help="Processes that share the model."),
    click.option("--cache-mb", type=click.IntRange(min=1), metavar="N", help="The key-value cache's budget."),
    options.threads_option,
    options.precision_option,
    click.option("--target", default="host", metavar="NAME", help="host (the default), or cuda for a GPU."),
    options.device_option,
)


def loading_options(command: Callable[..., Any]) -> Callable[..., Any]:
    return options.with_options(command, _OPTIONS)


def open_language_engine(folder: Path, adapter: str | None, **loading: Any) -> Engine:
    return open_engine(folder, adapter=locate_adapter(adapter), watch=_watch, **loading)


@contextmanager
def _watch() -> Iterator["Observer | None"]:
    click.echo("Compiling the model. Later runs take it from the cache.", err=True)
    with options.watch_on_terminal() as observer:
        yield observer
