"""`tensmith inspect`."""

import os
from collections import Counter
from pathlib import Path
from typing import Any

import click

from tensmith.api.sources import Source
from tensmith.base.errors import InputError
from tensmith.cli import options
from tensmith.cli.display import print_json, print_table, shape_text
from tensmith.runtime.executable import Executable

KINDS = ("graph", "loops", "llvm", "assembly")


@click.command()
@options.model_argument
@click.option(
    "--show",
    "kinds",
    multiple=True,
    type=click.Choice(KINDS),
    help="Compile, and print the graph after each pass, or each kernel in this form. Repeatable.",
)
@options.recipe_options
@options.json_option
def inspect(source: str, kinds: tuple[str, ...], recipe: options.Recipe, as_json: bool) -> None:
    """Describe MODEL, or show what it compiles to."""
    if options.is_compiled(source):
        options.refuse_compile_options(source, recipe)
        if kinds:
            raise InputError(f"'{source}' is already compiled, so --show cannot apply: give the ONNX model")
        facts = _describe_artifact(Path(source))
    else:
        from tensmith.cli.onnx_views import describe, print_programs

        checked = recipe.checked()
        model = Source(source).read()
        if kinds:
            print_programs(model, checked, kinds, as_json)
            return
        if option := recipe.first_set():
            raise click.UsageError(f"{option} applies only with --show")
        facts = describe(model)
    if as_json:
        print_json(facts)
    else:
        _print_facts(facts)


def _describe_artifact(path: Path) -> dict[str, Any]:
    with Executable(path, foreign=True) as executable:
        inputs, outputs = (
            [{"name": info.name, "dtype": info.dtype.name, "shape": info.shape} for info in infos]
            for infos in (executable.inputs, executable.outputs)
        )
        manifest = executable.manifest
    return {
        "target": manifest.target.name,
        "bytes": os.path.getsize(path),
        "inputs": inputs,
        "outputs": outputs,
        "kernels": dict(Counter(call.name for call in manifest.calls).most_common()),
    }


def _print_facts(facts: dict[str, Any]) -> None:
    print_table(((name, fact) for name, fact in facts.items() if isinstance(fact, str | int)), "Model")
    for name, fact in facts.items():
        if isinstance(fact, list):
            rows = ((each["name"], each["dtype"], shape_text(each["shape"])) for each in fact)
            print_table(rows, name.capitalize())
        elif isinstance(fact, dict):
            print_table(fact.items(), name.capitalize())
