"""`tensmith inspect`."""

import os
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from tensmith.api.sources import Source
from tensmith.base.errors import InputError
from tensmith.cli import options
from tensmith.cli.display import print_json, print_programs, print_table, shape_text
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.executable import Executable

KINDS = ("graph", "loops", "llvm", "assembly", "ptx")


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
            _print_ptx(source, kinds, as_json)
            return
        facts = _describe_artifact(Path(source))
    else:
        from tensmith.cli.onnx_views import describe, show_programs

        checked = recipe.checked()
        model = Source(source).read()
        if "ptx" in kinds and checked.target.architecture != "cuda":
            raise click.UsageError("--show ptx needs a GPU's target, such as --target cuda:sm_90")
        if kinds:
            show_programs(model, checked, kinds, as_json)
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
    launches: dict[str, Any] = {}
    if manifest.target.architecture == "cuda":
        kernels, launches["host"] = manifest.gpu_kernels or (), manifest.target.features[1]
        launches["blocks"] = {x.name: {"threads": x.threads, "shared_bytes": x.shared_bytes} for x in kernels}
    return {
        "target": manifest.target.name,
        "bytes": os.path.getsize(path),
        "inputs": inputs,
        "outputs": outputs,
        "kernels": dict(Counter(call.name for call in manifest.calls).most_common()),
        **launches,
    }


def _print_ptx(source: str, kinds: tuple[str, ...], as_json: bool) -> None:
    """It is the one form of a program that an artifact keeps as text."""
    with closing(Artifact(source)) as artifact:
        kernels, has_ptx = artifact.manifest.gpu_kernels or (), "ptx" in artifact.manifest.sections
        if not has_ptx or {*kinds} - {"ptx"}:
            what = "--show, apart from ptx," if has_ptx else "--show"
            raise InputError(f"'{source}' is already compiled, so {what} cannot apply: give the ONNX model")
        text = bytes(artifact.section("ptx"))
    modules = ((x.name, text[x.offset : text.index(0, x.offset)].decode(errors="replace")) for x in kernels)
    print_programs([{"kind": "ptx", "title": name, "text": module} for name, module in modules], as_json)


def _print_facts(facts: dict[str, Any]) -> None:
    print_table(((name, fact) for name, fact in facts.items() if isinstance(fact, str | int)), "Model")
    for name, fact in facts.items():
        if isinstance(fact, list):
            rows = ((each["name"], each["dtype"], shape_text(each["shape"])) for each in fact)
            print_table(rows, name.capitalize())
        elif name == "blocks":
            sizes = (
                (x, f"{n['threads']} threads", f"{n['shared_bytes']:,} shared bytes") for x, n in fact.items()
            )
            print_table(sizes, "Blocks")
        elif isinstance(fact, dict):
            print_table(fact.items(), name.capitalize())
