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

from benchmarks.arguments import positive
from benchmarks.chart import draw
from benchmarks.engines import ENGINES
from benchmarks.measure import CaseResult, measure_bandwidth, measure_case
from benchmarks.report import markdown
from benchmarks.suites import SUITES, Case, Suite
from tensmith.base.host import default_threads, host_target


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--models", nargs="+", help="only the races on these models")
    parser.add_argument(
        "--engines",
        nargs="+",
        choices=ENGINES,
        help="in place of each suite's. Speed-ups are those of the first; name one twice to see the noise",
    )
    parser.add_argument("--threads", type=positive, default=default_threads())
    parser.add_argument("--rounds", type=positive, default=11)
    parser.add_argument(
        "--chart", type=Path, metavar="FILE", default=Path("build/speed.svg"), help="where to draw"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure to this file")
    return parser.parse_args()


def cpu_name() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return names[0] if names else platform.machine()


def run_case(suite: Suite, case: Case, options: argparse.Namespace) -> CaseResult:
    print(f"Racing {suite.title}: {case.label}", file=sys.stderr)
    return measure_case(case, options.engines or ["tensmith", *case.rivals], options.threads, options.rounds)


def main() -> int:
    options = parse_options()
    suites: list[tuple[Suite, list[CaseResult]]] = []
    for suite in map(SUITES.__getitem__, options.suites):
        cases = [case for case in suite.cases if case.model in (options.models or [case.model])]
        if cases:
            suites.append((suite, [run_case(suite, case, options) for case in cases if suite.can_run]))
    results = [result for _, each in suites for result in each]
    if not results:
        sys.exit("none of the chosen races can run here")
    engines = dict.fromkeys(each.engine for result in results for each in result.engines)
    setting: dict[str, object] = {
        "command": shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]),
        "cpu": cpu_name(),
        "target": host_target().name,
        "threads": options.threads,
        "rounds": options.rounds,
        "read bandwidth (GB/s)": round(measure_bandwidth(options.threads), 1),
        "versions": ", ".join(f"{name} {version(name)}" for name in engines),
    }
    print(markdown(setting, suites))
    if options.json:
        figures = {
            "setting": setting,
            "suites": {suite.title: list(map(asdict, each)) for suite, each in suites},
        }
        options.json.write_text(json.dumps(figures, indent=2) + "\n")
    draw({suite.title: each for suite, each in suites if each}, options.chart)
    return int(not all(result.is_right for result in results))


if __name__ == "__main__":
    sys.exit(main())
