"""Times decoding, prefill, workers and the command's first token."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks import peak
from benchmarks.engines import Run
from benchmarks.llm import users
from benchmarks.llm.engines import Work, load_llama_cpp, load_tensmith
from benchmarks.race import Contestant, race, speed_up


@dataclass(frozen=True)
class Speed:
    rounds: list[float]  # the seconds of each turn's best run
    tokens_per_second: float
    peak_megabytes: float


@dataclass(frozen=True)
class Duel:
    ours: Speed
    rival: Speed
    rival_setting: str
    speed_up: float
    bandwidth: float  # bytes a second
    bandwidth_share: float | None  # that our weights stream at, when decoding


def against_llama_cpp(
    checkpoint: Path, weights: str, file: Path, work: Work, threads: int, rounds: int
) -> Duel:
    precision = "bf16" if weights == "native" else "exact"  # llama.cpp's BF16 rounds activations too
    ours = partial(load_tensmith, checkpoint, work, weights=weights, threads=threads, precision=precision)
    return _duel(ours, _both_settings(load_llama_cpp, file, work, threads), work, threads, rounds)


def on_one_file(file: Path, work: Work, threads: int, rounds: int) -> Duel:
    ours = partial(load_tensmith, file, work, threads=threads)
    return _duel(ours, _both_settings(load_llama_cpp, file, work, threads), work, threads, rounds)


def with_many_users(
    checkpoint: Path, weights: str, file: Path, work: Work, threads: int, rounds: int, over_http: bool
) -> Duel:
    options = {
        "weights": weights,
        "threads": threads,
        "precision": "bf16" if weights == "native" else "exact",
    }
    ours = partial(users.load_server if over_http else users.load_threads, checkpoint, work, **options)
    return _duel(ours, _both_settings(users.load_llama_cpp, file, work, threads), work, threads, rounds)


def _both_settings(load: Callable[..., Run], *arguments: object) -> dict[str, Callable[[], Run]]:
    return {
        "plain attention": partial(load, *arguments, False),
        "flash attention": partial(load, *arguments, True),
    }


def against_one_worker(checkpoint: Path, weights: str, work: Work, rounds: int) -> Duel:
    load = partial(load_tensmith, checkpoint, work, weights=weights, threads=1)
    return _duel(partial(load, workers=2), {"one worker": load}, work, 2, rounds)


def _duel(
    load: Callable[[], Run], rivals: dict[str, Callable[[], Run]], work: Work, cores: int, rounds: int
) -> Duel:
    """Race all the `rivals`, and keep the one that did best against us."""
    with ExitStack() as stack:
        # A run is long, and its weights do not fit in the caches, so one is as good as two.
        runners = [stack.enter_context(Contestant(each, least_runs=1)) for each in (load, *rivals.values())]
        reader = stack.enter_context(Contestant(partial(peak.load_read, cores)))
        *bests, reads = race([*runners, reader], rounds)
    ours, *others = (
        Speed(times, work.tokens / statistics.median(times), runner.peak_megabytes)
        for runner, times in zip(runners, bests)
    )
    setting, rival = min(zip(rivals, others), key=lambda each: speed_up(ours.rounds, each[1].rounds))
    bandwidth = reader.output / min(reads)
    is_streaming = len(work.prompt) == work.users == 1
    share = runners[0].output * work.tokens / min(ours.rounds) / bandwidth if is_streaming else None
    return Duel(ours, rival, setting, speed_up(ours.rounds, rival.rounds), bandwidth, share)


def first_token_seconds(model: str, weights: str, threads: int, rounds: int) -> float:
    """The median time from starting the command to its first text, after one run to warm the caches."""
    command = [sys.executable, "-m", "tensmith", "generate", model, "Why is the sky blue?"]
    command += ["--weights", weights, "--threads", str(threads), "--max-tokens", "8"]
    times = []
    for _ in range(rounds + 1):
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
            process.stdout.read(1)
            times.append(time.perf_counter() - start)
            _, errors = process.communicate()
        if process.returncode:
            raise ChildProcessError(errors.decode())
    return statistics.median(times[1:])
