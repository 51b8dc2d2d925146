"""`tensmith profile`."""

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from tensmith.api.model import Model
from tensmith.base.errors import InputError, TensmithError
from tensmith.base.files import atomic_write
from tensmith.cli import options
from tensmith.cli.arrays import read_feeds
from tensmith.cli.language_models import open_language_engine, optional_loading_options, refuse_given
from tensmith.cli.random_inputs import complete_feeds
from tensmith.cli.remote import Remote, open_model, remote_options
from tensmith.llm.checkpoint import locate
from tensmith.profiling import MetricCollector, PapiCollector, PerfCollector, Report

# The longer ending comes first.
FORMATS = {".trace.json": Report.trace, ".json": Report.json, ".html": Report.html, ".csv": Report.csv}


def _check_outputs(_: click.Context, __: click.Parameter, paths: tuple[Path, ...]) -> tuple[Path, ...]:
    for path in paths:
        if not path.name.endswith(tuple(FORMATS)):
            raise click.BadParameter(f"{str(path)!r} must end in one of {', '.join(FORMATS)}")
    return paths


@click.command()
@options.model_argument
@options.inputs_option
@options.input_option
@options.recipe_options
@options.threads_option
@click.option("--runs", type=click.IntRange(min=1), help="How many runs to time. Default: half a second's.")
@options.warmup_option
@click.option("--perf", multiple=True, metavar="EVENT,...", help="Count Linux perf events. Repeatable.")
@click.option("--papi", multiple=True, metavar="EVENT,...", help="Count PAPI events. Repeatable.")
@click.option(
    "--output",
    "-o",
    "outputs",
    multiple=True,
    type=click.Path(path_type=Path),
    callback=_check_outputs,
    metavar="FILE",
    help="Also write .html, .csv, .json, or .trace.json for Perfetto. Repeatable.",
)
@click.option(
    "--compare",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Print the changes since this .json report.",
)
@click.option("--group", is_flag=True, help="Sum the calls that run the same kernel on the same shapes.")
@click.option("--limit", type=click.IntRange(min=0), help="The most rows to print.")
@options.json_option
@optional_loading_options
@click.option(
    "--step",
    type=click.Choice(["decode", "prefill"]),
    default="decode",
    help="Of a language model: the token after a prompt (the default), or that prompt's last step.",
)
@click.option("--prompt-tokens", type=click.IntRange(min=1), help="That prompt's length. Default: 256.")
@remote_options
def profile(
    source: str,
    archive: Path | None,
    singles: dict[str, Path],
    recipe: options.Recipe,
    threads: int | None,
    runs: int | None,
    warmup: int | None,
    perf: tuple[str, ...],
    papi: tuple[str, ...],
    outputs: tuple[Path, ...],
    compare: Path | None,
    group: bool,
    limit: int | None,
    as_json: bool,
    loading: dict[str, Any] | None,
    step: str,
    prompt_tokens: int | None,
    remote: Remote | None,
) -> None:
    """Show where MODEL's time goes, kernel by kernel.

    Inputs that you do not give are made up, as for bench. MODEL may also be a .json report, to
    convert or compare it, or a language model: a name on the Hugging Face hub, a folder or a .gguf file.
    """
    if loading is None:
        refuse_given(("step", "prompt_tokens"), "is only for a language model")
    elif loading["workers"] > 1:
        raise click.UsageError("--workers cannot apply: only a model on one worker can be profiled")
    if compare and (as_json or group):
        raise click.UsageError("--compare prints a table of its own, so --json and --group cannot apply")
    baseline = compare and _read_report(compare)
    if loading is not None:
        from tensmith.llm.measuring import profile_step

        collectors = _collectors(perf, papi)
        with closing(open_language_engine(locate(source), **loading)) as engine:
            length = prompt_tokens or min(256, engine.context_length // 2)
            report = profile_step(engine, length, step == "decode", collectors, runs, warmup)
        report = replace(report, name=f"{source}, {report.name}")
    elif source.endswith(".json"):
        running = archive, singles, recipe.first_set(), threads, runs, warmup is not None, perf, papi
        if any(running) or remote or recipe.device:
            raise click.UsageError("a saved report is not run again, so options about running cannot apply")
        report = _read_report(Path(source))
    else:
        # A device makes its own, since this machine may lack its counters.
        collectors = _collectors(perf, papi) if remote is None else []
        given = read_feeds(archive, singles)
        recipe, wishes = recipe.for_made_up_inputs(source)
        with open_model(source, recipe, threads, remote) as model:
            feeds = complete_feeds(given, model.inputs, wishes)
            if isinstance(model, Model):
                report = model.profile(feeds, collectors, runs=runs, warmup=warmup)
            else:
                report = model.profile(
                    feeds, runs=runs, warmup=warmup, perf=_events(perf), papi=_events(papi)
                )
        report = replace(report, name=source)
    for path in outputs:
        render = next(render for ending, render in FORMATS.items() if path.name.endswith(ending))
        with atomic_write(path) as file:
            file.write(render(report).encode())
    if baseline:
        click.echo(report.compare(baseline).table(limit=limit))
    else:
        click.echo(report.json() if as_json else report.table(grouped=group, limit=limit))


def _collectors(perf: tuple[str, ...], papi: tuple[str, ...]) -> list[MetricCollector]:
    kinds = (PerfCollector, perf), (PapiCollector, papi)
    return [kind(events.split(",")) for kind, lists in kinds for events in lists]


def _events(lists: tuple[str, ...]) -> list[str]:
    return [event for events in lists for event in events.split(",")]


def _read_report(path: Path) -> Report:
    try:
        return Report.from_json(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read '{path}': {error.strerror or error}") from None
    except TensmithError as error:
        raise type(error)(f"cannot read '{path}': {error}") from None
