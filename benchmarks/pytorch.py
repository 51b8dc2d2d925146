"""Both PyTorch routes against eager PyTorch: `python -m benchmarks.pytorch resnet50|bert|gpt2`."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import tensmith
from benchmarks.export import FirstOutput, pytorch_model
from benchmarks.models import feeds

ROUNDS, RUNS = 5, 3
SETTLING_SECONDS = 0.05  # for the last engine's threads to stop spinning


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    name = parser.parse_args().model
    inputs = {key: torch.from_numpy(array) for key, array in feeds(name).items()}
    module, arguments = FirstOutput(pytorch_model(name), list(inputs)).eval(), tuple(inputs.values())
    torch.set_num_threads(tensmith.threads.count())
    with torch.no_grad(), tensmith.compile(torch.export.export(module, arguments)) as model:
        named = {info.name: x for info, x in zip(model.inputs, arguments)}
        checked = torch.compile(module, backend="tensmith")
        trusting = torch.compile(module, backend="tensmith", options={"check_weights": "version"})
        routes: dict[str, Callable[[], Any]] = {
            "eager": lambda: module(*arguments),
            "tensmith.compile": lambda: torch.from_numpy(model.run(named)[0]),
            "torch.compile": lambda: checked(*arguments),
            "torch.compile, check_weights=version": lambda: trusting(*arguments),
        }
        expected = module(*arguments)
        errors = {
            route: (run() - expected).abs().max() / expected.abs().max() for route, run in routes.items()
        }
        times: dict[str, list[float]] = {route: [] for route in routes}
        for route, run in list(routes.items()) * ROUNDS:
            time.sleep(SETTLING_SECONDS)
            for _ in range(RUNS):
                start = time.perf_counter()
                run()
                times[route].append(time.perf_counter() - start)
    for route, seconds in times.items():
        print(f"{name} {route:38} {statistics.median(seconds) * 1e3:7.1f} ms   error {errors[route]:.1e}")
    if not all(error < 1e-4 for error in errors.values()):
        raise SystemExit("a route's largest error is over 1e-4 of the largest output")


if __name__ == "__main__":
    main()
