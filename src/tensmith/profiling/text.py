"""How reports write numbers, names, aligned columns and CSV."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence

from rich.cells import cell_len

from tensmith.base.text import printable
from tensmith.profiling.records import Call, Profile, ratio

OUTSIDE = "(outside kernels)"


def time_text(microseconds: float) -> str:
    if abs(microseconds) >= 1e6:
        return f"{microseconds / 1e6:.3f} s"
    return f"{microseconds / 1e3:.3f} ms" if abs(microseconds) >= 1e3 else f"{microseconds:.1f} us"


def amount_text(amount: float, unit: str = "") -> str:
    """Three digits and a decimal prefix."""
    for prefix in ("", "k", "M", "G", "T"):
        if abs(amount) < 999.5 or prefix == "T":
            break
        amount /= 1e3
    return f"{amount:.3g}{' ' if unit else ''}{prefix}{unit}"


# The columns that the terminal and the page share: each one's heading, explanation, value and format.
COLUMNS: tuple[tuple[str, str, Callable[[Call], float], Callable[[float], str]], ...] = (
    ("Count", "launches in one run", lambda call: call.count, "{:g}".format),
    ("Threads", "busy on average", lambda call: ratio(call.busy_us, call.duration_us), "{:.1f}".format),
    ("FLOP", "arithmetic operations", lambda call: call.flops, amount_text),
    ("Bytes", "of the operands and the result", lambda call: call.bytes, amount_text),
    ("GFLOP/s", "FLOP over time", lambda call: call.gflops, "{:.1f}".format),
    ("Peak", "share of the FMA peak", lambda call: call.peak_share, "{:.0%}".format),
    ("GB/s", "bytes over time", lambda call: call.gbps, "{:.1f}".format),
    (
        "Bandwidth",
        "share of main memory's; caches can exceed it",
        lambda call: call.bandwidth_share,
        "{:.0%}".format,
    ),
)


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def shapes_text(call: Call) -> str:
    texts = [*map(shape_text, call.shapes)]
    return f"{', '.join(texts[:-1])} -> {''.join(texts[-1:])}".strip()


def nodes_text(nodes: Sequence[str]) -> str:
    """The first node, and how many more there are."""
    return "".join(nodes[:1]) + (f" +{len(nodes) - 1}" if len(nodes) > 1 else "")


def machine_text(profile: Profile) -> str:
    machine = profile.machine
    if machine.device != "cpu":
        return (
            f"{machine.name}, {machine.device}: rated for {machine.peak_gflops:.0f} GFLOP/s of float32 FMA, "
            f"which tensor cores can exceed, and {machine.bandwidth_gbps:.1f} GB/s"
        )
    return (
        f"{machine.name}, {machine.threads} thread{'s' * (machine.threads != 1)}: "
        f"FMA peak {machine.peak_gflops:.0f} GFLOP/s, memory bandwidth {machine.bandwidth_gbps:.1f} GB/s"
    )


def aligned(rows: Iterable[Sequence[str]], left: Iterable[int]) -> list[str]:
    """Lines whose columns line up: to the right, apart from those in `left`."""
    cells = [[*map(printable, row)] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells)]
    lefts = {column % len(widths) for column in left}

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return cell + padding if column in lefts else padding + cell

    return ["  ".join(padded(*each) for each in enumerate(row)).rstrip() for row in cells]


def csv_text(rows: Iterable[Iterable[str | float | None]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_csv_cell, row) for row in rows)
    return text.getvalue()


def _csv_cell(cell: str | float | None) -> str | float | None:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe marks it as text."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
