"""`tensmith compile`."""

import os
import time
from pathlib import Path

import click

from tensmith.base.errors import InputError
from tensmith.base.text import printable
from tensmith.cli import options
from tensmith.cli.display import print_json


@click.command("compile")
@options.model_argument
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="The artifact to write. Default: the model's name with .tsm, in the current folder.",
)
@options.recipe_options
@options.json_option
def compile_command(source: str, output: Path | None, recipe: options.Recipe, as_json: bool) -> None:
    """Compile MODEL into one .tsm file."""
    output = output or Path(f"{Path(source).stem}.tsm")
    if options.is_compiled(source) and os.path.exists(source):
        raise InputError(f"'{source}' is already compiled: give the ONNX model")
    options.refuse_overwriting(output, source, recipe.tuning)
    start = time.perf_counter()
    with options.open_model(source, recipe, None) as model:
        model.save(output)
    seconds, size = time.perf_counter() - start, output.stat().st_size
    if as_json:
        print_json({"output": str(output), "bytes": size, "seconds": seconds})
    else:
        click.echo(printable(f"Wrote {output} ({size / 1e6:.2f} MB) in {seconds:.2f} s"))
