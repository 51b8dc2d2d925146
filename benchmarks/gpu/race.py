"""A child: `python -m benchmarks.gpu.race FOLDER [--small] NAME...`.

It compiles and checks its workloads, makes FOLDER/NAME.ready for the first, and waits for its input to end.
Then it has the GPU to itself, and writes FOLDER/NAME.json for each.
"""

import copy
import json
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tensmith
from benchmarks.gpu.report import COMPILED, EAGER, OURS
from benchmarks.gpu.timing import latencies_ms
from benchmarks.gpu.workloads import workload
from tensmith.base.files import atomic_write
from tensmith.frontend.aten.tensors import array_of
from tensmith.runtime.cuda.uploading import to_gpu

WARM_UP_CALLS = 4  # "reduce-overhead" records its graph in the second or third
# A build of PyTorch with no CUDA still goes through the motions, on the CPU.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Race:
    def __init__(self, name: str, small: bool, stack: ExitStack) -> None:
        self._name, self._small = name, small
        module, arguments = workload(name, small)
        program, start = torch.export.export(module, arguments), time.perf_counter()
        self._model = model = stack.enter_context(tensmith.compile(program, target="cuda", precision="fast"))
        self._facts: dict[str, Any] = {"compile_seconds": time.perf_counter() - start, "rivals_on": DEVICE}
        placed = (x.cuda() if DEVICE == "cuda" else to_gpu(array_of(x), 0) for x in arguments)
        self._feeds = feeds = {info.name: x for info, x in zip(model.inputs, placed, strict=True)}
        expected = _values(_in_pytorch(module, arguments, torch.float32)())
        eager = _in_pytorch(module, arguments, torch.bfloat16)
        self._runs: dict[str, Callable[[], Any]] = {OURS: lambda: model.run(feeds)[0], EAGER: eager}
        if name != "matmul" and DEVICE == "cuda":
            self._runs[COMPILED] = partial(torch.compile(eager.func, mode="reduce-overhead"), *eager.args)
        self._facts["errors"] = {
            # The last is a graph's replay, in both engines.
            contender: max(error_of(run(), expected) for _ in range(WARM_UP_CALLS))
            for contender, run in self._runs.items()
        }

    def finish(self, folder: Path) -> None:
        rounds, calls = (1, 2) if self._small else (10, 30)
        self._facts["ms"] = latencies_ms(self._runs, rounds, calls)
        with atomic_write(folder / f"{self._name}.json") as file:
            file.write(json.dumps(self._facts).encode())
        profile = self._model.profile(self._feeds, runs=calls, warmup=0)
        (folder / f"{self._name}.profile.txt").write_text(profile.table(grouped=True))


def _in_pytorch(module: Any, arguments: tuple[Any, ...], dtype: Any) -> partial[Any]:
    moved = (x.to(DEVICE, dtype if x.is_floating_point() else x.dtype) for x in arguments)
    return partial(copy.deepcopy(module).to(DEVICE, dtype), *moved)


def _values(result: Any) -> Any:
    return np.asarray(result.float().cpu() if torch.is_tensor(result) else result).astype(np.float64)


def error_of(result: Any, expected: Any) -> float:
    """Relative, in the L2 norm. A wrong shape or a NaN counts as infinite."""
    if (actual := _values(result)).shape != expected.shape or not np.isfinite(actual).all():
        return float("inf")
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def main(folder: str, *words: str) -> None:
    names = [word for word in words if word != "--small"]
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False  # for the reference
    torch.backends.cudnn.benchmark = True
    with ExitStack() as stack:
        races = [Race(name, "--small" in words, stack) for name in names]
        Path(folder, f"{names[0]}.ready").touch()
        sys.stdin.read()
        for race in races:
            race.finish(Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
