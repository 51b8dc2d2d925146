"""`tensmith compile`."""

import os
import time
from pathlib import Path

import click

from tensmith.api.model import Model
from tensmith.base.errors import InputError
from tensmith.base.text import printable
from tensmith.cli import options
from tensmith.cli.display import print_json
from tensmith.runtime.executable import Executable


@click.command("compile")
@options.model_argument
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The artifact to write. Default: the model's name with .tsm, in the current folder.",
)
@click.option(
    "--library",
    is_flag=True,
    help="Write a library and a C header instead: shared, or static if FILE ends in .a. Default: libNAME.so.",
)
@click.option(
    "--donate", multiple=True, metavar="NAME", help="An input that a run may update in place. Repeatable."
)
@options.recipe_options
@options.json_option
def compile_command(
    source: str, output: Path | None, library: bool, recipe: options.Recipe, as_json: bool
) -> None:
    """Compile MODEL into one .tsm file, or into a library for C programs."""
    stem = Path(source).stem
    output = output or Path(f"lib{stem}.so" if library else f"{stem}.tsm")
    if library:
        from tensmith.backends.cpu.host.library import library_name

        library_name(output)  # refuses a bad name before the wait
    elif options.is_compiled(source) and os.path.exists(source):
        raise InputError(f"'{source}' is already compiled: give the ONNX model")
    options.refuse_overwriting(output, source, recipe.tuning)
    start, header = time.perf_counter(), {}
    with _open(source, recipe) as model:
        if library:
            header["header"] = str(model.export_library(output))
        else:
            model.save(output)
    seconds, size = time.perf_counter() - start, output.stat().st_size
    if as_json:
        print_json({"output": str(output), **header, "bytes": size, "seconds": seconds})
    else:
        also = f" and {header['header']}" if header else ""
        click.echo(printable(f"Wrote {output} ({size / 1e6:.2f} MB){also} in {seconds:.2f} s"))


def _open(source: str, recipe: options.Recipe) -> Model:
    """An artifact need not run here to become a library."""
    if not options.is_compiled(source):
        return options.compile_model(source, recipe)
    options.refuse_compile_options(source, recipe)
    return Model(Executable(source, foreign=True))
