"""A C program linked to an exported ResNet-50, against `run`: `python -m benchmarks.library`."""

import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import tensmith
from benchmarks import models

PROGRAM = Path(__file__).parents[1] / "examples" / "run_library.c"
MOST_RATIO = 1.05
ROUNDS, RUNS, WARM_UP = 7, 20, 3


def link_program(library: Path, compiler: Sequence[str] = ("cc",)) -> Path:
    """The example, linked to a library named `model`."""
    folder = library.parent
    search = [f"-Wl,-rpath,{folder}"] if library.suffix == ".so" else []
    command = [
        *compiler,
        "-O2",
        PROGRAM,
        f"-I{folder}",
        library,
        *search,
        "-pthread",
        "-o",
        folder / "program",
    ]
    subprocess.run(command, check=True)
    return folder / "program"


def run_program(
    program: Path, feeds: Mapping[str, Any], threads: int, runs: int = 1, emulator: Sequence[str] = ()
) -> tuple[list[bytes], list[float]]:
    """Each output's bytes, and each run's milliseconds."""
    folder, arguments = program.parent, []
    for index, array in enumerate(feeds.values()):
        array.tofile(folder / f"input-{index}.bin")
        arguments += [f"input-{index}.bin", "x".join(map(str, array.shape))]
    command = [*emulator, program, str(threads), str(runs), *arguments]
    printed = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout
    return [path.read_bytes() for path in sorted(folder.glob("output-*.bin"))], [*map(float, printed.split())]


def main() -> int:
    feeds, threads = models.feeds("resnet50"), tensmith.threads.count()
    shapes = {name: array.shape for name, array in feeds.items()}
    with (
        tensmith.compile(models.path("resnet50"), shapes=shapes) as model,
        tempfile.TemporaryDirectory() as folder,
    ):
        model.export_library(library := Path(folder) / "libmodel.so")
        program, expected = link_program(library), [array.tobytes() for array in model.run(feeds)]
        rounds, same = [], True
        for _ in range(ROUNDS):  # taking turns gives both the same share of any disturbance
            outputs, times = run_program(program, feeds, threads, WARM_UP + RUNS)
            same &= outputs == expected
            rounds.append(
                (np.median(times[WARM_UP:]), model.benchmark(feeds, repeats=RUNS, warmup=WARM_UP).median_ms)
            )
    in_c, in_python = np.median(rounds, axis=0)
    print(
        f"ResNet-50, {threads} threads: C {in_c:.2f} ms, run {in_python:.2f} ms, ratio {in_c / in_python:.3f}"
    )
    print("The outputs are", "identical" if same else "DIFFERENT")
    return int(not same or in_c > MOST_RATIO * in_python)


if __name__ == "__main__":
    sys.exit(main())
