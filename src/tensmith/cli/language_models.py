"""The options that load a language model, which `generate`, `serve`, `bench` and `profile` share."""

import functools
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from tensmith.cli import options
from tensmith.llm.checkpoint import locate_adapter
from tensmith.llm.engine import WEIGHTS, Engine, open_engine
from tensmith.llm.gguf.names import SUFFIX, is_gguf

if TYPE_CHECKING:
    from tensmith.compiler.observer import Observer

_OWN_OPTIONS = (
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
)
_OPTIONS = (
    *_OWN_OPTIONS,
    options.threads_option,
    options.precision_option,
    click.option("--target", default="host", metavar="NAME", help="host (the default), or cuda for a GPU."),
    options.device_option,
)


def loading_options(command: Callable[..., Any]) -> Callable[..., Any]:
    return options.with_options(command, _OPTIONS)


def optional_loading_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """For a command that takes other models too, and has a `recipe` and `threads` for those.

    Gives it `loading`, which is None unless MODEL is a language model.
    """

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> Any:
        own = {name: arguments.pop(name) for name in ("adapter", "weights", "workers", "cache_mb")}
        if not _is_language_model(arguments["source"]):
            refuse_given(own, "is only for a language model")
            return command(loading=None, **arguments)
        refuse_given(
            ("archive", "singles", "shapes", "tuning", "address"), "cannot apply to a language model"
        )
        shared = {name: getattr(arguments["recipe"], name) for name in ("precision", "target", "device")}
        return command(loading=own | shared | {"threads": arguments["threads"]}, **arguments)

    return options.with_options(wrapper, _OWN_OPTIONS)


def refuse_given(names: Collection[str], reason: str) -> None:
    context = click.get_current_context()
    for each in context.command.params:
        if each.name in names and context.get_parameter_source(each.name) is ParameterSource.COMMANDLINE:
            raise click.UsageError(f"{each.opts[0]} {reason}")


def _is_language_model(source: str) -> bool:
    """A name on the hub has at most one slash, and no ending such as `.onnx`."""
    path = os.path.expanduser(source)
    if (is_named_gguf := source.lower().endswith(SUFFIX)) or os.path.exists(path):
        return is_named_gguf or is_gguf(path) or os.path.isdir(path)
    is_name = re.fullmatch(r"(hf://)?(\w[\w.-]*/)?\w[\w.-]*", source)
    return bool(is_name) and not re.search(r"\.[A-Za-z][A-Za-z0-9]*$", source)


def open_language_engine(folder: Path, adapter: str | None, **loading: Any) -> Engine:
    return open_engine(folder, adapter=locate_adapter(adapter), watch=_watch, **loading)


@contextmanager
def _watch() -> Iterator["Observer | None"]:
    click.echo("Compiling the model. Later runs take it from the cache.", err=True)
    with options.watch_on_terminal() as observer:
        yield observer
