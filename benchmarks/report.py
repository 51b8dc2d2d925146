"""Writes results as Markdown tables."""

import statistics
from collections.abc import Iterable

from benchmarks.measure import CaseResult
from benchmarks.suites import Suite


def table(header: list[str], rows: Iterable[list[str]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def _speed(results: list[CaseResult]) -> str:
    engines = [each.engine for each in results[0].engines]
    header = ["Case", *(f"{name} (ms)" for name in engines)]
    header += [f"Speed-up over {name}" for name in engines[1:]]
    rows = [
        [
            result.label,
            *(f"{each.median_ms:.3g}" for each in result.engines),
            *(f"{each.speed_up:.2f}x" for each in result.engines[1:]),
        ]
        for result in results
    ]
    rivals = zip(*(result.engines[1:] for result in results))
    means = [f"{statistics.geometric_mean(each.speed_up for each in rival):.2f}x" for rival in rivals]
    if means and len(results) > 1:
        rows.append(["geometric mean", *[""] * len(engines), *means])
    return table(header, rows)


def _details(results: list[CaseResult]) -> str:
    header = ["Case", "Engine", "Share of FMA peak", "Error", "Load (s)", "First result (s)", "Peak MB"]
    rows = (
        [
            result.label,
            each.engine,
            f"{each.peak_share:.0%} of {result.fma_peak_gflops:.0f} GFLOP/s" if each.peak_share else "",
            f"{each.error:.1e}" + (" WRONG" if each is result.engines[0] and not result.is_right else ""),
            f"{each.load_seconds:.2f}",
            f"{each.first_result_seconds:.2f}",
            f"{each.peak_megabytes:.0f}",
        ]
        for result in results
        for each in result.engines
    )
    return table(header, rows)


def _rounding(results: list[CaseResult]) -> str:
    rows = (
        [
            result.label,
            f"{result.engines[0].error:.1e}" + ("" if result.is_right else " WRONG"),
            f"{each.error:.1e}",
            each.name,
            f"{result.engines[0].error / each.error:.2f}",
            f"{result.allowed_error / each.error:.2f}",
        ]
        for result in results
        if (each := result.yardstick)
    )
    return table(["Case", "Error", "ONNX Runtime's", "With", "Ratio", "Allowed"], rows)


def _compilation(results: list[CaseResult]) -> str:
    rows = [
        [
            result.label,
            f"{each.cold_seconds:.1f}",
            f"{each.cold_first_result_seconds:.1f}",
            f"{each.cold_peak_megabytes:.0f}",
            f"{each.cached_seconds:.2f}",
        ]
        for result in results
        if (each := result.compilation)
    ]
    return (
        table(["Case", "Cold compile (s)", "To first result (s)", "Its peak MB", "Load from cache (s)"], rows)
        if rows
        else ""
    )


def _summary(suites: list[tuple[Suite, list[CaseResult]]]) -> str:
    def row(suite: Suite, results: list[CaseResult]) -> list[str]:
        aim = f"{suite.mean}x" + (f", none under {suite.least}x" if suite.least else "")
        if not results:
            return [suite.title, aim, "", "", f"not run: no {suite.needs}"]
        ratios = [result.speed_up for result in results]
        mean, least = statistics.geometric_mean(ratios), min(ratios)
        met = mean >= suite.mean and least >= suite.least and all(result.is_right for result in results)
        return [suite.title, aim, f"{mean:.2f}x", f"{least:.2f}x", "met" if met else "missed"]

    return table(
        ["Against the faster rival", "Aim", "Geometric mean", "Least", ""], (row(*each) for each in suites)
    )


def markdown(setting: dict[str, object], suites: list[tuple[Suite, list[CaseResult]]]) -> str:
    parts = ["\n".join(f"- {name}: {value}" for name, value in setting.items()), _summary(suites)]
    for suite, results in suites:
        if results:
            details = _rounding if results[0].yardstick else _details
            parts += [f"## {suite.title}", _speed(results), details(results), _compilation(results)]
    return "\n\n".join(filter(None, parts))
