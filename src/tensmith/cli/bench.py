"""`tensmith bench`."""

import time
from contextlib import closing
from pathlib import Path
from typing import Any

import click
import numpy as np

from tensmith.api.model import Model
from tensmith.cli import options
from tensmith.cli.arrays import read_feeds
from tensmith.cli.display import print_json, print_table, shape_text
from tensmith.cli.language_models import open_language_engine, optional_loading_options, refuse_given
from tensmith.cli.random_inputs import complete_feeds
from tensmith.cli.remote import Remote, open_model, remote_options
from tensmith.llm.checkpoint import locate

FIGURES = ("median", "iqr", "mean", "stdev", "best", "p90", "p99", "worst")


@click.command()
@options.model_argument
@options.inputs_option
@options.input_option
@options.recipe_options
@options.threads_option
@click.option("--seconds", type=click.FloatRange(min=0), default=2.0, help="How long to measure. Default: 2.")
@click.option("--repeats", type=click.IntRange(min=1), help="Take this many measurements, however long.")
@options.warmup_option
@click.option(
    "--min-repeat-ms",
    type=click.FloatRange(min=0),
    default=0.0,
    help="Make each measurement the mean of as many runs as fill this time.",
)
@click.option("--flush-cache", is_flag=True, help="Empty the CPU's caches before every run.")
@options.json_option
@optional_loading_options
@click.option(
    "--prompt-tokens", type=click.IntRange(min=1), help="Of a language model's prompt. Default: 512."
)
@click.option("--new-tokens", type=click.IntRange(min=1), help="How many it then decodes. Default: 128.")
@click.option("--users", type=click.IntRange(1, 1024), default=1, help="How many ask it at once. Default: 1.")
@remote_options
def bench(
    source: str,
    archive: Path | None,
    singles: dict[str, Path],
    recipe: options.Recipe,
    threads: int | None,
    as_json: bool,
    remote: Remote | None,
    loading: dict[str, Any] | None,
    prompt_tokens: int | None,
    new_tokens: int | None,
    users: int,
    **plan: Any,
) -> None:
    """Measure MODEL's latency.

    Inputs that you do not give are made up, and a symbolic size that nothing sets is 1. With a .tsm
    file, --shape sizes the made-up inputs.

    MODEL may also be a language model: a name on the Hugging Face hub, a folder or a .gguf file. Its speeds
    on a prompt and in decoding are then measured, by default three times.
    """
    if loading is not None:
        refuse_given(("seconds", "min_repeat_ms", "flush_cache"), "cannot apply to a language model")
        rounds = plan["repeats"] or 3, 1 if plan["warmup"] is None else plan["warmup"]
        _bench_language_model(source, loading, prompt_tokens, new_tokens, users, *rounds, as_json)
        return
    refuse_given(("prompt_tokens", "new_tokens", "users"), "is only for a language model")
    given = read_feeds(archive, singles)
    recipe, wishes = recipe.for_made_up_inputs(source)
    start = time.perf_counter()
    with open_model(source, recipe, threads, remote) as model:
        ready_seconds = time.perf_counter() - start
        feeds = complete_feeds(given, model.inputs, wishes)
        timing = model.benchmark(feeds, **plan)
        threads = model._executable.threads if isinstance(model, Model) else model.threads
    used = {name: np.shape(value) for name, value in feeds.items()}
    figures = {f"{name}_ms": getattr(timing, f"{name}_ms") for name in FIGURES}
    if as_json:
        print_json(
            {
                **figures,
                "repeats": timing.repeats,
                "runs": timing.runs,
                "threads": threads,
                "ready_seconds": ready_seconds,
                "shapes": used,
            }
        )
        return
    print_table(((name, shape_text(shape)) for name, shape in used.items()), "Inputs")
    rows = [(name.removesuffix("_ms"), f"{value:.3f} ms") for name, value in figures.items()]
    rows += [("repeats", str(timing.repeats)), ("runs", str(timing.runs))]
    rows += [("threads", str(threads)), ("ready in", f"{ready_seconds:.2f} s")]
    print_table(rows, "Latency")


def _bench_language_model(
    source: str,
    loading: dict[str, Any],
    prompt_tokens: int | None,
    new_tokens: int | None,
    users: int,
    repeats: int,
    warmup: int,
    as_json: bool,
) -> None:
    from tensmith.llm.measuring import measure

    start = time.perf_counter()
    with closing(open_language_engine(locate(source), **loading)) as engine:
        ready_seconds = time.perf_counter() - start
        prompt_tokens = prompt_tokens or min(512, engine.context_length // 2)
        new_tokens = new_tokens or max(min(128, engine.context_length - prompt_tokens - 1), 1)
        speeds = measure(engine, prompt_tokens, new_tokens, users, repeats, warmup)
    if as_json:
        work = {"prompt_tokens": prompt_tokens, "new_tokens": new_tokens, "users": users, "repeats": repeats}
        print_json(speeds._asdict() | work | {"ready_seconds": ready_seconds})
        return
    rows = [
        (f"prefill {prompt_tokens}", f"{speeds.prefill_tokens_per_second:,.1f} tokens/s"),
        (f"decode {new_tokens}", f"{speeds.decode_tokens_per_second:,.1f} tokens/s"),
        ("first token", f"{speeds.first_token_ms:,.1f} ms"),
        ("repeats", str(repeats)),
        ("ready in", f"{ready_seconds:.2f} s"),
    ]
    print_table(rows, "Speed" if users == 1 else f"Speed of {users} users together")
