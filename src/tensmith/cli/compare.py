"""`tensmith compare`."""

from pathlib import Path
from typing import Any

import click

from tensmith.base.errors import InputError
from tensmith.base.text import printable
from tensmith.cli import options
from tensmith.cli.arrays import read_feeds
from tensmith.cli.random_inputs import complete_feeds
from tensmith.tools import comparing

DIVERGES = 3  # the exit status; 1 and 2 mean that no comparison was made


@click.command()
@options.model_argument
@options.inputs_option
@options.input_option
@click.option(
    "--against",
    default="interpreter",
    metavar="REFERENCE",
    help="interpreter (the default), onnxruntime, or an .npz file of saved tensors.",
)
@click.option("--rtol", type=float, help="Relative tolerance. Default: by type; 1e-4 for float32.")
@click.option(
    "--atol", type=float, help="Absolute tolerance. Default: rtol times each tensor's typical size."
)
@click.option(
    "--save-case",
    "case",
    type=click.Path(path_type=Path, file_okay=False),
    metavar="FOLDER",
    help="Write the node that diverges, with its inputs, as a small model.",
)
@options.shape_option
@options.target_option
@options.device_option
@click.option("--precision", default="exact", metavar="NAME", help="exact (the default), fast, bf16 or int8.")
@options.threads_option
@options.json_option
def compare(
    source: str,
    archive: Path | None,
    singles: dict[str, Path],
    case: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Check MODEL against a reference, and name the first node that diverges.

    If you give no inputs they are made up, and a symbolic size that --shape does not set is 1. The exit
    status is 3 if anything differs.
    """
    if options.is_compiled(source):
        raise InputError(f"'{source}' is already compiled, and has no nodes to compare: give the ONNX model")
    feeds = read_feeds(archive, singles)
    if not feeds and settings["against"] in ("interpreter", "onnxruntime"):
        shapes, target, precision, device = (settings[x] for x in ("shapes", "target", "precision", "device"))
        recipe = options.Recipe(shapes, target, precision, None, device=device)
        with options.compile_model(source, recipe, settings["threads"]) as model:
            feeds = complete_feeds({}, model.inputs, {})
    report = comparing.compare(source, feeds, **settings)
    click.echo(report.json() if as_json else "\n".join(map(printable, str(report).split("\n"))))
    if case and report.divergence:
        report.save_case(case)
        click.echo(printable(f"Wrote model.onnx, inputs.npz and expected.npz to '{case}'."), err=True)
    if not report.ok:
        raise SystemExit(DIVERGES)
