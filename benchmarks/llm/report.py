"""Writes the results as Markdown tables, each with the aim that it is held to."""

import statistics

from benchmarks.llm.accuracy import Accuracy
from benchmarks.llm.engines import RIVALS
from benchmarks.llm.speed import Duel
from benchmarks.report import table


def _section(title: str, header: list[str], rows: list[list[str]], *aims: tuple[str, bool]) -> str:
    verdicts = "\n".join(f"- {aim}: {'met' if met else 'missed'}" for aim, met in aims)
    return "\n\n".join(filter(None, [f"## {title}", table(header, rows), verdicts]))


def accuracy(results: dict[str, Accuracy]) -> str:
    rows, aims = [], []
    for kind, each in results.items():
        name = f"tensmith {kind}" if kind in RIVALS else f"llama.cpp {kind}"
        name += ", bf16 precision" if kind == "native" else ""
        rows.append([name, f"{each.divergence:.3g}", f"{each.weight_bytes / 1e6:.1f}"])
        if kind in ("int8", "int4"):
            rival = results[RIVALS[kind]]
            divergence, size = each.divergence / rival.divergence, each.weight_bytes / rival.weight_bytes
            aim = f"{kind} has {divergence:.2f}x the divergence of {RIVALS[kind]} at {size:.3f}x its size"
            aims.append((f"{aim}. At most 1.1x and 1.05x", divergence <= 1.1 and size <= 1.05))
    return _section("Accuracy", ["Weights", "Mean KL divergence from native", "MB"], rows, *aims)


def _share(duel: Duel) -> str:
    return f"{duel.bandwidth_share:.0%} of {duel.bandwidth / 1e9:.1f} GB/s" if duel.bandwidth_share else ""


def _speeds(duel: Duel) -> list[str]:
    rates = (f"{each.tokens_per_second:.0f}" for each in (duel.ours, duel.rival))
    return [*rates, f"{duel.speed_up:.2f}x", _share(duel)]


def against_llama_cpp(title: str, duels: dict[str, Duel], aim: float = 1.3) -> str:
    header = ["Weights", "tensmith (tokens/s)", "llama.cpp (tokens/s)", "Speed-up", "Read bandwidth"]
    header += ["Peak MB", "llama.cpp's peak MB", "Its faster setting"]
    rows = [
        [
            f"{kind} against {RIVALS[kind]}" if kind in RIVALS else kind,
            *_speeds(duel),
            *(f"{each.peak_megabytes:.0f}" for each in (duel.ours, duel.rival)),
            duel.rival_setting,
        ]
        for kind, duel in duels.items()
    ]
    ratios = [duel.speed_up for duel in duels.values()]
    mean = statistics.geometric_mean(ratios)
    aims = [
        (f"geometric mean {mean:.2f}x. At least {aim}x, none under 1.0x", mean >= aim and min(ratios) >= 1)
    ]
    aims += [
        (f"{kind} streams its weights at 75% of the bandwidth", duel.bandwidth_share >= 0.75)
        for kind, duel in duels.items()
        if duel.bandwidth_share and kind in ("native", "int8")
    ]
    return _section(title, header, rows, *aims)


def workers(duels: dict[str, Duel]) -> str:
    header = ["Weights", "Two workers (tokens/s)", "One worker (tokens/s)", "Speed-up", "Read bandwidth"]
    rows = [[kind, *_speeds(duel)] for kind, duel in duels.items()]
    met = all(duel.speed_up >= 1.5 or duel.bandwidth_share >= 0.9 for duel in duels.values())
    return _section("Workers of one thread", header, rows, ("1.5x, or 90% of the bandwidth", met))


def first_token(seconds: dict[str, float]) -> str:
    rows = [[kind, f"{each:.2f}"] for kind, each in seconds.items()]
    aim = ("within 2 s", max(seconds.values()) <= 2)
    return _section("First token", ["Weights", "Seconds from starting the command"], rows, aim)
