"""Races `torch.compile` on Tensmith against eager PyTorch and Inductor: `python -m benchmarks.pytorch`."""

import argparse
import os
import statistics
import tempfile
from contextlib import ExitStack
from functools import partial

import torch

import tensmith
from benchmarks.engines import Run, relative_error
from benchmarks.pytorch_workloads import WORKLOADS
from benchmarks.race import Contestant, race, speed_up

INFERENCE = ("resnet50", "bert", "recommender", "generate")
ENGINES = {
    "tensmith": partial(torch.compile, backend="tensmith"),
    "eager": lambda forward: forward,
    "inductor": torch.compile,
    "tensmith-version": partial(torch.compile, backend="tensmith", options={"check_weights": "version"}),
}
MOST_ERROR = 1e-4


def load(workload: str, engine: str, threads: int, caches: str) -> Run:
    os.environ.update(TENSMITH_CACHE_DIR=f"{caches}/tensmith", TORCHINDUCTOR_CACHE_DIR=f"{caches}/inductor")
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    return WORKLOADS[workload](ENGINES[engine])


def measure(workload: str, options: argparse.Namespace) -> dict[str, float]:
    """Prints a line for each engine, and gives the first one's speed-up over each."""
    with ExitStack() as stack:
        caches = options.caches or stack.enter_context(tempfile.TemporaryDirectory())
        engines = {
            name: stack.enter_context(Contestant(partial(load, workload, name, options.threads, caches)))
            for name in options.engines
        }
        times = race(list(engines.values()), options.rounds)
    ratios = {name: speed_up(times[0], own) for name, own in zip(engines, times)}
    for (name, engine), own in zip(engines.items(), times):
        error = relative_error(engine.output, engines["eager"].output) if "eager" in engines else 0
        print(
            f"{workload:17}{name:17}{statistics.median(own) * 1e3:9.3f} ms {ratios[name]:6.2f}x   "
            f"first call {engine.first_result_seconds - engine.load_seconds:5.1f} s   "
            f"peak {engine.peak_megabytes:5.0f} MB   error {error:.1e}",
            flush=True,
        )
        if name.startswith("tensmith") and not error < MOST_ERROR:
            raise SystemExit(f"the error is over {MOST_ERROR}")
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=INFERENCE, help=", ".join(WORKLOADS))
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=["tensmith", "eager", "inductor"])
    parser.add_argument("--threads", type=int, default=tensmith.threads.count())
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--caches", help="a folder that keeps compiled code; by default each compile is cold")
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workloads {sorted(unknown)}")
    results = [measure(workload, options) for workload in options.workloads]
    for name in options.engines[1:]:
        print(f"geometric mean over {name}: {statistics.geometric_mean(each[name] for each in results):.2f}x")


if __name__ == "__main__":
    main()
