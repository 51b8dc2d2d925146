"""`tensmith run`."""

import math
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from tensmith.base.files import atomic_write
from tensmith.base.npz import write_arrays
from tensmith.cli import options
from tensmith.cli.arrays import read_feeds, refuse_other_formats
from tensmith.cli.display import print_json, print_table, shape_text
from tensmith.cli.remote import Remote, open_model, remote_options
from tensmith.runtime.signature import TensorInfo, require_tensors

PREVIEW_VALUES = 6


@click.command()
@options.model_argument
@options.inputs_option
@options.input_option
@click.option(
    "--output", "-o", type=click.Path(path_type=Path), metavar="FILE", help="Write the outputs as .npz."
)
@options.recipe_options
@options.threads_option
@options.json_option
@remote_options
def run(
    source: str,
    archive: Path | None,
    singles: dict[str, Path],
    output: Path | None,
    recipe: options.Recipe,
    threads: int | None,
    as_json: bool,
    remote: Remote | None,
) -> None:
    """Run MODEL once on inputs from files."""
    if output:
        options.refuse_overwriting(output, source, archive, recipe.tuning, *singles.values())
        refuse_other_formats(output)
    feeds = read_feeds(archive, singles)
    with open_model(source, recipe, threads, remote) as model:
        # Strings and maps can be shown, but an .npz file would hold them only as pickles.
        checked = (info for info in model.outputs if output or not _is_text(info))
        require_tensors(
            checked, "--output" if output and any(map(_is_text, model.outputs)) else "this command"
        )
        results = dict(zip((info.name for info in model.outputs), map(_as_array, model.run(feeds))))
    if output:
        with atomic_write(output) as file:
            write_arrays(file, results)
    if as_json:
        print_json({"outputs": [_describe(name, array, not output) for name, array in results.items()]})
    else:
        print_table(
            (name, each.dtype, shape_text(each.shape), _preview(each)) for name, each in results.items()
        )


def _is_text(info: TensorInfo) -> bool:
    return info.kind == "sequence of maps" or (info.kind == "tensor" and info.dtype == object)


def _as_array(result: Any) -> NDArray[Any]:
    return np.array(result, object) if isinstance(result, list) else result


def _preview(array: NDArray[Any]) -> str:
    values = array.reshape(-1)[:PREVIEW_VALUES].tolist()
    texts = [f"{value:.5g}" if isinstance(value, float) else repr(value) for value in values]
    return " ".join(texts) + (" ..." if array.size > PREVIEW_VALUES else "")


def _finite(item: object) -> object:
    """A string as it is, and a map with text for the values that JSON has no numbers for."""
    if not isinstance(item, dict):
        return item
    return {key: value if math.isfinite(value) else str(value) for key, value in item.items()}


def _describe(name: str, array: NDArray[Any], with_values: bool) -> dict[str, object]:
    facts: dict[str, object] = {"name": name, "dtype": array.dtype.name, "shape": array.shape}
    if with_values and array.dtype == object:
        facts["values"] = [*map(_finite, array)] if array.ndim == 1 else array.tolist()
    elif with_values:
        values = array.astype(object)
        strange = ~np.isfinite(array)  # JSON has no numbers for these, so they become "nan" and "inf"
        values[strange] = [str(value) for value in values[strange]]
        facts["values"] = values.tolist()
    return facts
