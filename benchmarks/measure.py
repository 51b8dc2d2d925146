"""Everything that is measured for one model."""

import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import peak
from benchmarks.engines import ENGINES, Job, Run, load_onnxruntime, load_tensmith, relative_error
from benchmarks.race import Contestant, race, speed_up

TOLERANCE = 1e-3


@dataclass(frozen=True)
class EngineResult:
    engine: str
    rounds_ms: list[float]  # the best run of each burst
    median_ms: float
    speed_up: float  # of the first engine over this one
    peak_share: float
    error: float  # relative L2, against ONNX Runtime
    load_seconds: float  # includes importing the engine
    first_result_seconds: float
    peak_megabytes: float


@dataclass(frozen=True)
class CompileResult:
    cold_seconds: float
    cold_peak_megabytes: float  # of the compiling process, without its workers
    cached_seconds: float


@dataclass(frozen=True)
class ModelResult:
    model: str
    fma_peak_gflops: float
    engines: list[EngineResult]
    compilation: CompileResult | None


def _compile_with_cache(job: Job, cache: Path) -> Run:
    os.environ["TENSMITH_CACHE_DIR"] = str(cache)
    return load_tensmith(job)


def _measure_compilation(job: Job, artifact: Path) -> CompileResult:
    """Compile with an empty cache, then with a full one, and leave the result in `artifact`."""
    cache = artifact.with_name("cache")
    cold = Contestant(partial(_compile_with_cache, job, cache))
    cold.close()
    cached = Contestant(partial(_compile_with_cache, job, cache))
    cached.close()
    command = [sys.executable, "-m", "tensmith", "compile", str(job.file), f"--output={artifact}"]
    command += [f"--target={job.target}", *(f"--shape={name}={size}" for name, size in job.sizes.items())]
    environment = {**os.environ, "TENSMITH_CACHE_DIR": str(cache)}
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    return CompileResult(cold.load_seconds, cold.peak_megabytes, cached.load_seconds)


def measure_model(name: str, job: Job, gflop: float, engines: list[str], rounds: int) -> ModelResult:
    """Race `engines` on one model. Tensmith runs from an artifact, as it would in production."""
    with Contestant(partial(load_onnxruntime, job)) as oracle:  # also brings the file into the page cache
        expected = oracle.output
    with ExitStack() as stack:
        jobs, compilation = dict.fromkeys(engines, job), None
        if "tensmith" in engines:
            # Beside the model, since the temporary folder may be small or held in memory.
            folder = stack.enter_context(tempfile.TemporaryDirectory(dir=job.file.parent))
            jobs["tensmith"] = replace(job, file=Path(folder, "model.tsm"))
            compilation = _measure_compilation(job, jobs["tensmith"].file)
        runners = [stack.enter_context(Contestant(partial(ENGINES[each], jobs[each]))) for each in engines]
        fma = stack.enter_context(Contestant(partial(peak.load_fma, job.threads)))
        *bests, fma_bests = race([*runners, fma], rounds)
    peak_gflops = fma.output / min(fma_bests) / 1e9
    results = [
        EngineResult(
            engine=engine,
            rounds_ms=[1e3 * seconds for seconds in times],
            median_ms=1e3 * statistics.median(times),
            speed_up=speed_up(bests[0], times),
            peak_share=gflop / min(times) / peak_gflops,
            error=relative_error(runner.output, expected),
            load_seconds=runner.load_seconds,
            first_result_seconds=runner.first_result_seconds,
            peak_megabytes=runner.peak_megabytes,
        )
        for engine, runner, times in zip(engines, runners, bests)
    ]
    return ModelResult(name, peak_gflops, results, compilation)


def measure_bandwidth(threads: int) -> float:
    """The machine's read bandwidth in GB/s."""
    with Contestant(partial(peak.load_read, threads)) as reader:
        return float(reader.output / reader.burst(1.0) / 1e9)
