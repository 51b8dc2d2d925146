"""The options that commands share, and the model that they describe."""

import functools
import os
import re
import sys
from collections.abc import Callable, Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tensmith.api.compiling import Compilation
from tensmith.api.model import Model
from tensmith.api.options import PRECISIONS, Options, Shapes, checked_options
from tensmith.api.targets import opener_on
from tensmith.base.errors import InputError
from tensmith.base.target import Target
from tensmith.runtime.artifact import is_artifact

if TYPE_CHECKING:
    from tensmith.compiler.observer import Observer


def _refuse_repeat(name: str, given: Container[str]) -> None:
    if name in given:
        raise click.BadParameter(f"{name!r} is given twice")


def _parse_shapes(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> Shapes:
    shapes: dict[str, int | tuple[int, ...]] = {}
    for text in texts:
        match = re.fullmatch(r"(.+)=([0-9]{1,19}(?:[x,][0-9]{1,19})*)", text, re.DOTALL)
        if match is None:
            raise click.BadParameter(f"{text!r} is not like input_ids=1x128 or batch_size=8")
        sizes = tuple(map(int, re.split("[x,]", match[2])))
        _refuse_repeat(match[1], shapes)
        shapes[match[1]] = sizes if len(sizes) > 1 else sizes[0]
    return shapes


def _parse_inputs(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for text in texts:
        name, _equals, file = text.partition("=")
        if not name or not file:
            raise click.BadParameter(f"{text!r} is not like input_ids=ids.npy")
        _refuse_repeat(name, files)
        files[name] = Path(os.path.expanduser(file))  # not every shell expands a ~ that follows a =
    return files


model_argument = click.argument("source", metavar="MODEL")
shape_option = click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="NAME=1x128",
    callback=_parse_shapes,
    help="Pin an input's shape, or a symbolic size. Repeatable.",
)
target_option = click.option(
    "--target",
    default="host",
    metavar="NAME",
    help="host (the default), x86-64-v3, aarch64, cuda, cuda:sm_90 and so on.",
)
device_option = click.option(
    "--device", metavar="GPU", help="The GPU to use, if the target is one. Default: cuda:0."
)
precision_option = click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    default="exact",
    help="fast and bf16 round products' operands to 16 bits, and int8 to 8. Default: exact.",
)
_tuning_option = click.option(
    "--tuning", type=click.Path(path_type=Path), metavar="FILE", help="Records that `tensmith tune` wrote."
)
threads_option = click.option("--threads", type=click.IntRange(min=1), help="The most threads to use.")
inputs_option = click.option(
    "--inputs",
    "archive",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Named inputs: .npz or .json.",
)
input_option = click.option(
    "--input",
    "singles",
    multiple=True,
    metavar="NAME=FILE",
    callback=_parse_inputs,
    help="One input: .npy, ONNX .pb or .json. Repeatable.",
)
warmup_option = click.option("--warmup", type=click.IntRange(min=0), help="How many untimed runs come first.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def is_compiled(source: str) -> bool:
    """The suffix counts too, so that a damaged artifact is reported as one."""
    return is_artifact(source) or source.endswith(".tsm")


@dataclass(frozen=True)
class Recipe:
    """The options that decide what a model compiles to, and the GPU that decides what "cuda" means."""

    shapes: Shapes
    target: str | Target
    precision: str
    tuning: Path | None
    donate: tuple[str, ...] = ()
    device: str | None = None

    def first_set(self) -> str | None:
        """The first option that is not at its default."""
        changed = {
            "--shape": self.shapes,
            "--target": self.target != "host",
            "--precision": self.precision != "exact",
            "--tuning": self.tuning,
            "--donate": self.donate,
        }
        return next((option for option, value in changed.items() if value), None)

    def checked(self) -> Options:
        return checked_options(
            self.shapes, self.target, self.precision, self.tuning, self.donate, self.device
        )

    def on(self, device: Target) -> "Recipe":
        """For a device, the target "host" means the device's own. So does "cuda", if it is a GPU."""
        is_own = self.target == "host" or self.target == device.architecture == "cuda"
        return replace(self, target=device) if is_own else self

    def for_made_up_inputs(self, source: str) -> tuple["Recipe", Shapes]:
        """An artifact's sizes cannot be pinned, so with one `--shape` sizes the inputs instead."""
        return (replace(self, shapes={}), self.shapes) if is_compiled(source) else (self, {})


def with_options(command: Callable[..., Any], decorators: Sequence[Callable[..., Any]]) -> Callable[..., Any]:
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


def recipe_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the command one argument for them all: `recipe`."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> Any:
        recipe = Recipe(
            **{each.name: arguments.pop(each.name) for each in fields(Recipe) if each.name in arguments}
        )
        return command(recipe=recipe, **arguments)

    return shape_option(target_option(device_option(precision_option(_tuning_option(wrapper)))))


def refuse_compile_options(source: str, recipe: Recipe) -> None:
    if option := recipe.first_set():
        raise InputError(f"'{source}' is already compiled, so {option} cannot apply: give the ONNX model")


def refuse_overwriting(output: Path, *sources: str | Path | None) -> None:
    """Keep a slip in `--output` from destroying a file that the command reads."""
    for source in filter(None, sources):
        if os.path.exists(source) and os.path.exists(output) and output.samefile(source):
            raise InputError(f"--output '{output}' would overwrite the model or one of its inputs")


def watch_on_terminal() -> "AbstractContextManager[Observer | None]":
    if not sys.stderr.isatty():
        return nullcontext()
    from tensmith.api.progress import progress_bar

    return progress_bar()


def compile_model(source: str, recipe: Recipe, threads: int | None = None) -> Model:
    return Compilation(source, recipe.checked(), threads, watch_on_terminal, opener_on(recipe.device)).model()
