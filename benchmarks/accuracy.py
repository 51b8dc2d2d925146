"""Judges the answers that the engines gave in a race."""

import statistics
from functools import partial

from benchmarks import models
from benchmarks.engines import ENGINES, Job, Run, load_onnxruntime, relative_error
from benchmarks.race import Contestant

TOLERANCE = 1e-3  # for float32, against ONNX Runtime
BF16_ALLOWANCE = 2.0  # times the rival's error
QUANTISED_ALLOWANCE = 1.1  # times ONNX Runtime's distance from the float model
QUANTISED_SEEDS = range(24)


def _answers(engine: str, job: Job, model: str, seeds: range) -> Run:
    run = ENGINES[engine](job)

    def answer(seed: int) -> object:
        job.feeds.update(models.feeds(model, seed))  # `run` reads this very mapping
        return run()

    return lambda: [answer(seed).copy() for seed in seeds]


def distances_from_float(
    model: str, jobs: dict[str, Job], exact: Job, seeds: range = QUANTISED_SEEDS
) -> dict[str, float]:
    """Each engine's mean error over many inputs, since one ulp can move any one quantised answer far."""

    def answers(engine: str, job: Job) -> list[object]:
        with Contestant(partial(_answers, engine, job, model, seeds)) as contestant:
            return contestant.output

    expected = answers("onnxruntime", exact)
    return {
        engine: statistics.mean(map(relative_error, answers(engine, job), expected))
        for engine, job in jobs.items()
    }


def reference_output(job: Job) -> object:
    with Contestant(partial(load_onnxruntime, job)) as oracle:
        return oracle.output


def allowed_error(model: str, precision: str, errors: dict[str, float]) -> float:
    if model in models.QUANTISED:
        return QUANTISED_ALLOWANCE * errors.get("onnxruntime", float("inf"))
    return BF16_ALLOWANCE * errors.get("openvino", float("inf")) if precision == "bf16" else TOLERANCE
