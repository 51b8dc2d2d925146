"""Loads a model into each engine, with the same thread count and pinned shapes."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models import Feeds

Run = Callable[[], Any]  # one inference, which returns the first output


@dataclass(frozen=True)
class Job:
    file: Path
    feeds: Feeds
    threads: int
    sizes: dict[str, int]  # the value of each symbolic size
    target: str = "host"
    precision: str = "exact"
    environment: dict[str, str] = field(default_factory=dict)  # for OpenVINO


def symbolic_sizes(file: Path, feeds: Feeds) -> dict[str, int]:
    """The values that `feeds` give to the model's named sizes."""
    import onnx

    return {
        dimension.dim_param: size
        for value in onnx.load(file, load_external_data=False).graph.input
        for dimension, size in zip(value.type.tensor_type.shape.dim, feeds[value.name].shape)
        if dimension.dim_param
    }


def relative_error(actual: Any, expected: Any) -> float:
    """The L2 norm of the difference, relative to that of `expected`."""
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return float("inf")
    expected = expected.astype(np.float64)
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def onnxruntime_session(file: Path | bytes, threads: int, sizes: dict[str, int]) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])


def load_onnxruntime(job: Job) -> Run:
    session = onnxruntime_session(job.file, job.threads, job.sizes)
    return lambda: session.run(None, job.feeds)[0]


def load_openvino(job: Job) -> Run:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    os.environ.update(job.environment)
    import openvino

    core = openvino.Core()
    model = core.read_model(job.file)
    if job.sizes:
        model.reshape({name: list(array.shape) for name, array in job.feeds.items()})
    settings = {
        "INFERENCE_NUM_THREADS": job.threads,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "bf16" if job.precision == "bf16" else "f32",  # it would pick for itself
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer(job.feeds, share_inputs=True)[0]


def compile_job(job: Job) -> Any:
    import tensmith

    options = {"shapes": job.sizes, "target": job.target, "precision": job.precision}
    return tensmith.compile(job.file, threads=job.threads, **options)


def load_tensmith(job: Job) -> Run:
    import tensmith

    model = tensmith.load(job.file, threads=job.threads) if job.file.suffix == ".tsm" else compile_job(job)
    return lambda: model.run(job.feeds)[0]


ENGINES = {"tensmith": load_tensmith, "onnxruntime": load_onnxruntime, "openvino": load_openvino}
