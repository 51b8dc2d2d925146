"""Times a cold compile to its first result, against OpenVINO's: `python -m benchmarks.startup`."""

import argparse
import compileall
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import models, varied
from benchmarks.arguments import positive
from benchmarks.engines import Job, Run, load_openvino, load_tensmith, relative_error, symbolic_sizes
from benchmarks.race import Contestant

ALLOWED_ERROR = 1e-3


def _with_cache(job: Job, cache: str) -> Run:
    os.environ["TENSMITH_CACHE_DIR"] = cache
    os.environ.pop("TENSMITH_CACHE_MB", None)
    return load_tensmith(job)


def _started(load: Callable[[], Run]) -> Contestant:
    with Contestant(load) as process:
        return process


def one_round(job: Job, rival: bool) -> list[float]:
    """Seconds with an empty cache, with only the model's kernels in it, and in OpenVINO."""
    # Beside the model, since the temporary folder may be small or held in memory.
    with tempfile.TemporaryDirectory(dir=job.file.parent) as cache:
        runs = [_started(partial(_with_cache, job, cache))]
        for artifact in Path(cache).glob("*.tsm"):
            artifact.unlink()
        runs.append(_started(partial(_with_cache, job, cache)))
    runs += [_started(partial(load_openvino, job)) for _ in range(rival)]
    if (error := max(relative_error(run.output, runs[-1].output) for run in runs)) > ALLOWED_ERROR:
        raise SystemExit(f"the results of {job.file.name} differ by {error:.2g}")
    return [run.first_result_seconds for run in runs]


def _job(name: str, threads: int) -> Job:
    file = models.path(name)
    file.read_bytes()  # so that no engine waits for the disk
    if name in varied.NAMES:
        return Job(file, next(varied.cases(name)), threads, {})
    return Job(file, feeds := models.feeds(name), threads, symbolic_sizes(file, feeds))


def main() -> None:
    # Not at the top, where each timed process would import them before its clock starts.
    import tensmith
    from benchmarks.report import table
    from tensmith.base.host import usable_cores

    parser = argparse.ArgumentParser(description=__doc__)
    choices = (*models.NAMES, *varied.NAMES)
    parser.add_argument("--models", nargs="+", choices=choices, default=[*models.NAMES, "piper"])
    parser.add_argument("--threads", type=positive, default=usable_cores())
    parser.add_argument("--rounds", type=positive, default=2, help="the best of which is shown")
    options = parser.parse_args()
    compileall.compile_dir(Path(tensmith.__file__).parent, quiet=2)  # as pip does for an installed package
    rows, ratios = [], []
    for name in options.models:
        job, rival = _job(name, options.threads), name in models.NAMES
        best = list(map(min, zip(*(one_round(job, rival) for _ in range(options.rounds)))))
        ratios += [best[0] / theirs for theirs in best[2:]]
        rows.append(
            [name, *(f"{each:.2f}" for each in best), *([f"{ratios[-1]:.2f}x"] if rival else ["", ""])]
        )
    print(
        table(["Model", "Cold compile (s)", "Kernels cached (s)", "OpenVINO (s)", "Cold over OpenVINO"], rows)
    )
    if ratios:
        print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
