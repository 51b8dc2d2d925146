"""Races the engines on the benchmark models, and prints the results as Markdown."""

import argparse
import json
import platform
import re
import shlex
import sys
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from benchmarks import models
from benchmarks.engines import ENGINES, Job, symbolic_sizes
from benchmarks.measure import TOLERANCE, measure_bandwidth, measure_model
from benchmarks.report import markdown
from tensmith.base.host import default_threads, resolve_target


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models.NAMES, default=models.NAMES)
    parser.add_argument(
        "--engines",
        nargs="+",
        choices=ENGINES,
        default=list(ENGINES),
        help="speed-ups are those of the first; name an engine twice to see the noise",
    )
    parser.add_argument("--threads", type=positive, default=default_threads())
    parser.add_argument("--rounds", type=positive, default=11)
    parser.add_argument("--target", default="host", help="what Tensmith compiles for")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure to this file")
    return parser.parse_args()


def cpu_name() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return names[0] if names else platform.machine()


def main() -> int:
    options = parse_options()
    target = resolve_target(options.target)
    files = {name: models.path(name) for name in options.models}
    results = []
    for name, file in files.items():
        print(f"Racing on {name}", file=sys.stderr)
        feeds = models.feeds(name)
        job = Job(file, feeds, options.threads, symbolic_sizes(file, feeds), options.target)
        results.append(measure_model(name, job, models.GFLOP[name], options.engines, options.rounds))
    setting: dict[str, object] = {
        "command": shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]),
        "cpu": cpu_name(),
        "target": target.name,
        "threads": options.threads,
        "rounds": options.rounds,
        "read bandwidth (GB/s)": round(measure_bandwidth(options.threads), 1),
        "versions": ", ".join(f"{name} {version(name)}" for name in dict.fromkeys(options.engines)),
    }
    print(markdown(setting, results))
    if options.json:
        figures = {"setting": setting, "results": [asdict(result) for result in results]}
        options.json.write_text(json.dumps(figures, indent=2) + "\n")
    return int(any(each.error > TOLERANCE for result in results for each in result.engines))


if __name__ == "__main__":
    sys.exit(main())
