"""Writes results as Markdown tables."""

import statistics
from collections.abc import Iterable

from benchmarks.measure import TOLERANCE, ModelResult


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def _speed(results: list[ModelResult]) -> str:
    engines = [each.engine for each in results[0].engines]
    header = ["Model", *(f"{name} (ms)" for name in engines)]
    header += [f"Speed-up over {name}" for name in engines[1:]]
    rows = [
        [
            result.model,
            *(f"{each.median_ms:.1f}" for each in result.engines),
            *(f"{each.speed_up:.2f}x" for each in result.engines[1:]),
        ]
        for result in results
    ]
    rivals = zip(*(result.engines[1:] for result in results))
    means = [f"{statistics.geometric_mean(each.speed_up for each in rival):.2f}x" for rival in rivals]
    if means and len(results) > 1:
        rows.append(["geometric mean", *[""] * len(engines), *means])
    return _table(header, rows)


def _details(results: list[ModelResult]) -> str:
    header = ["Model", "Engine", "Share of FMA peak", "Error", "Load (s)", "First result (s)", "Peak MB"]
    rows = (
        [
            result.model,
            each.engine,
            f"{each.peak_share:.0%} of {result.fma_peak_gflops:.0f} GFLOP/s",
            f"{each.error:.1e}" + (" WRONG" if each.error > TOLERANCE else ""),
            f"{each.load_seconds:.2f}",
            f"{each.first_result_seconds:.2f}",
            f"{each.peak_megabytes:.0f}",
        ]
        for result in results
        for each in result.engines
    )
    return _table(header, rows)


def _compilation(results: list[ModelResult]) -> str:
    rows = [
        [
            result.model,
            f"{each.cold_seconds:.1f}",
            f"{each.cold_peak_megabytes:.0f}",
            f"{each.cached_seconds:.2f}",
        ]
        for result in results
        if (each := result.compilation)
    ]
    return _table(["Model", "Cold compile (s)", "Its peak MB", "Load from cache (s)"], rows) if rows else ""


def markdown(setting: dict[str, object], results: list[ModelResult]) -> str:
    facts = "\n".join(f"- {name}: {value}" for name, value in setting.items())
    return "\n\n".join(filter(None, [facts, _speed(results), _details(results), _compilation(results)]))
