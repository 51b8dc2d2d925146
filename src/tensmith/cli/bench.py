"""`tensmith bench`."""

import time
from pathlib import Path
from typing import Any

import click
import numpy as np
from numpy.typing import NDArray

from tensmith.api.options import Shapes
from tensmith.base.errors import InputError
from tensmith.cli import options
from tensmith.cli.arrays import read_feeds
from tensmith.cli.display import print_json, print_table, shape_text
from tensmith.runtime.pool import POOL
from tensmith.runtime.signature import TensorInfo


@click.command()
@options.model_argument
@options.inputs_option
@options.input_option
@options.shape_option
@options.target_option
@options.threads_option
@click.option("--seconds", type=click.FloatRange(min=0), default=2.0, help="How long to measure. Default: 2.")
@options.json_option
def bench(
    source: str,
    archive: Path | None,
    singles: dict[str, Path],
    shapes: Shapes,
    target: str,
    threads: int | None,
    seconds: float,
    as_json: bool,
) -> None:
    """Measure MODEL's latency.

    Inputs that you do not give are made up, and a symbolic size that nothing sets is 1. With a .tsm
    file, --shape sizes the made-up inputs.
    """
    given = read_feeds(archive, singles)
    pins, wishes = ({}, shapes) if options.is_compiled(source) else (shapes, {})
    start = time.perf_counter()
    with options.open_model(source, pins, target, threads) as model:
        ready_seconds = time.perf_counter() - start
        feeds = _complete(given, model.inputs, wishes)
        timing = model.benchmark(feeds, seconds=seconds)
        threads = POOL.share(threads)
    used = {name: np.shape(value) for name, value in feeds.items()}
    figures = {"median_ms": timing.median_ms, "best_ms": timing.best_ms, "p90_ms": timing.p90_ms}
    if as_json:
        print_json(
            {
                **figures,
                "runs": timing.runs,
                "threads": threads,
                "ready_seconds": ready_seconds,
                "shapes": used,
            }
        )
        return
    print_table(((name, shape_text(shape)) for name, shape in used.items()), "Inputs")
    rows = [(name.removesuffix("_ms"), f"{value:.3f} ms") for name, value in figures.items()]
    rows += [("runs", str(timing.runs)), ("threads", str(threads)), ("ready in", f"{ready_seconds:.2f} s")]
    print_table(rows, "Latency")


def _complete(given: dict[str, Any], inputs: list[TensorInfo], wishes: Shapes) -> dict[str, Any]:
    """Add made-up inputs whose sizes agree with the given ones, and with `wishes`."""
    names = [info.name for info in inputs]
    sizes = {size: 1 for info in inputs for size in info.shape if isinstance(size, str)}
    shapes: dict[str, tuple[int, ...]] = {}
    for name, wish in wishes.items():
        if name in sizes and isinstance(wish, int):
            sizes[name] = wish
        elif name in names:
            shapes[name] = (wish,) if isinstance(wish, int) else tuple(wish)
        else:
            raise InputError(
                f"--shape names {name!r}, but the inputs are {names} and the sizes {list(sizes)}"
            )
    # As objects, so that a ragged list gets as far as `run`, which explains it.
    shapes |= {
        name: np.shape(np.array(each, object) if isinstance(each, list) else each)
        for name, each in given.items()
    }
    for info in inputs:
        sizes |= {size: n for size, n in zip(info.shape, shapes.get(info.name, ())) if isinstance(size, str)}
    feeds = dict(given)
    for info in inputs:
        if info.name not in given:
            default = tuple(sizes[size] if isinstance(size, str) else size for size in info.shape)
            feeds[info.name] = _made_up(info, shapes.get(info.name, default))
    return feeds


def _made_up(info: TensorInfo, shape: tuple[int, ...]) -> NDArray[Any]:
    try:
        if info.dtype.kind in "biu":
            return np.ones(shape, info.dtype)  # valid as a token id and as a mask
        return np.random.default_rng(0).standard_normal(shape, np.float32).astype(info.dtype, copy=False)
    except (MemoryError, ValueError):
        raise InputError(f"input {info.name!r} of shape {shape} is too large to allocate") from None
