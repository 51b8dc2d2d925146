"""Everything that is measured in one race."""

import os
import statistics
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import models, peak
from benchmarks.accuracy import allowed_error, distances_from_float, reference_output
from benchmarks.engines import ENGINES, Job, Run, compile_job, load_tensmith, relative_error, symbolic_sizes
from benchmarks.race import Contestant, race, speed_up
from benchmarks.suites import Case
from benchmarks.yardsticks import SEEDS, Yardstick, yardstick_for


@dataclass(frozen=True)
class EngineResult:
    engine: str
    rounds_ms: list[float]  # the best run of each burst
    median_ms: float
    speed_up: float  # of the first engine over this one
    peak_share: float | None
    error: float  # relative L2, against the float32 model in ONNX Runtime
    load_seconds: float  # includes importing the engine
    first_result_seconds: float
    peak_megabytes: float


@dataclass(frozen=True)
class CompileResult:
    cold_seconds: float
    cold_first_result_seconds: float
    cold_peak_megabytes: float  # of the compiling process, without its workers
    cached_seconds: float


@dataclass(frozen=True)
class CaseResult:
    label: str
    fma_peak_gflops: float
    engines: list[EngineResult]
    allowed_error: float  # for the first engine
    compilation: CompileResult | None
    yardstick: Yardstick | None = None

    @property
    def speed_up(self) -> float:
        """Over the faster rival."""
        return min((each.speed_up for each in self.engines[1:]), default=1.0)

    @property
    def is_right(self) -> bool:
        return self.engines[0].error <= self.allowed_error


def _compile(job: Job, cache: Path, artifact: Path | None = None) -> Run:
    os.environ["TENSMITH_CACHE_DIR"] = str(cache)
    if artifact is not None:
        with compile_job(job) as model:
            model.save(artifact)
    return load_tensmith(job)


def _measure_compilation(job: Job, artifact: Path) -> CompileResult:
    """Compile with an empty cache, then with a full one, and leave the result in `artifact`."""
    cache = artifact.with_name("cache")
    with (
        Contestant(partial(_compile, job, cache)) as cold,
        Contestant(partial(_compile, job, cache)) as cached,
    ):
        Contestant(partial(_compile, job, cache, artifact)).close()
    return CompileResult(
        cold.load_seconds, cold.first_result_seconds, cold.peak_megabytes, cached.load_seconds
    )


def _job(case: Case, model: str, threads: int) -> Job:
    file, feeds = models.path(model), case.feeds()
    sizes = symbolic_sizes(file, feeds) if case.pinned else {}
    return Job(file, feeds, case.threads or threads, sizes, case.target, case.precision, case.environment)


def measure_case(case: Case, engines: list[str], threads: int, rounds: int) -> CaseResult:
    """Race `engines`. Tensmith runs from an artifact, as it would in production."""
    job, exact = (
        _job(case, name, threads) for name in (case.model, models.QUANTISED.get(case.model, case.model))
    )
    if case.is_rounded:
        return _measure_rounded(case, job, engines, rounds)
    expected = reference_output(exact)  # also brings the file into the page cache
    with ExitStack() as stack:
        jobs, compilation = dict.fromkeys(engines, job), None
        if "tensmith" in engines:
            # Beside the model, since the temporary folder may be small or held in memory.
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=job.file.parent))
            jobs["tensmith"] = replace(job, file=Path(folder, "model.tsm"))
            compilation = _measure_compilation(job, jobs["tensmith"].file)
        runners = [stack.enter_context(Contestant(partial(ENGINES[each], jobs[each]))) for each in engines]
        errors = {engine: relative_error(runner.output, expected) for engine, runner in zip(engines, runners)}
        if case.model in models.QUANTISED:
            errors = distances_from_float(case.model, jobs, exact)
        fma = stack.enter_context(Contestant(partial(peak.load_fma, job.threads)))
        *bests, fma_bests = race([*runners, fma], rounds)
    peak_gflops = fma.output / min(fma_bests) / 1e9
    results = _results(engines, runners, bests, errors, case.gflop and case.gflop / peak_gflops)
    return CaseResult(
        case.label, peak_gflops, results, allowed_error(case.model, case.precision, errors), compilation
    )


def _measure_rounded(case: Case, job: Job, engines: list[str], rounds: int) -> CaseResult:
    """Only speed and error, which keeps it short. Tensmith runs from the cache."""
    yardstick, errors = yardstick_for(case.model, case.precision), dict.fromkeys(engines, 0.0)
    if "tensmith" in engines:
        errors |= distances_from_float(case.model, {"tensmith": job}, job, SEEDS)
    with ExitStack() as stack:
        runners = [stack.enter_context(Contestant(partial(ENGINES[each], job))) for each in engines]
        results = _results(engines, runners, race(runners, rounds), errors, None)
    return CaseResult(case.label, 0.0, results, yardstick.allowed_error, None, yardstick)


def _results(
    engines: list[str],
    runners: list[Contestant],
    bests: list[list[float]],
    errors: dict[str, float],
    seconds_at_peak: float | None,
) -> list[EngineResult]:
    return [
        EngineResult(
            engine=engine,
            rounds_ms=[1e3 * seconds for seconds in times],
            median_ms=1e3 * statistics.median(times),
            speed_up=speed_up(bests[0], times),
            peak_share=seconds_at_peak and seconds_at_peak / min(times),
            error=errors[engine],
            load_seconds=runner.load_seconds,
            first_result_seconds=runner.first_result_seconds,
            peak_megabytes=runner.peak_megabytes,
        )
        for engine, runner, times in zip(engines, runners, bests)
    ]


def measure_bandwidth(threads: int) -> float:
    """The machine's read bandwidth in GB/s."""
    with Contestant(partial(peak.load_read, threads)) as reader:
        return float(reader.output / reader.burst(1.0) / 1e9)
