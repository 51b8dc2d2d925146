"""Both PyTorch routes against eager PyTorch: `python -m benchmarks.pytorch resnet50|bert|gpt2`."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import tensmith
from benchmarks.export import FirstOutput, pytorch_model
from benchmarks.models import feeds

ROUNDS, RUNS = 3, 3
SETTLING_SECONDS = 0.05  # for the last engine's threads to stop spinning
MOST_ERROR = 1e-4  # of the largest output


def race(label: str, run: Callable[[], Any], eager: Callable[[], Any]) -> None:
    """They take turns, and the medians are printed."""
    expected = eager()
    error = (run() - expected).abs().max() / expected.abs().max()
    times: dict[Callable[[], Any], list[float]] = {run: [], eager: []}
    for contestant in list(times) * ROUNDS:
        time.sleep(SETTLING_SECONDS)
        for _ in range(RUNS):
            start = time.perf_counter()
            contestant()
            times[contestant].append(time.perf_counter() - start)
    own, other = (statistics.median(seconds) * 1e3 for seconds in times.values())
    print(f"{label:48} {own:7.1f} ms   eager {other:7.1f} ms   error {error:.1e}", flush=True)
    if not error < MOST_ERROR:
        raise SystemExit(f"the error is over {MOST_ERROR}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    name = parser.parse_args().model
    inputs = {key: torch.from_numpy(array) for key, array in feeds(name).items()}
    module, arguments = FirstOutput(pytorch_model(name), list(inputs)).eval(), tuple(inputs.values())
    torch.set_num_threads(tensmith.threads.count())
    eager = partial(module, *arguments)
    with tensmith.compile(torch.export.export(module, arguments)) as model:
        named = {info.name: x for info, x in zip(model.inputs, arguments)}
        race(f"{name} tensmith.compile", lambda: torch.from_numpy(model.run(named)[0]), eager)
    for check in ("contents", "version"):
        compiled = torch.compile(module, backend="tensmith", options={"check_weights": check})
        race(f"{name} torch.compile, check_weights={check}", partial(compiled, *arguments), eager)


if __name__ == "__main__":
    main()
