"""A report as a terminal table, and as CSV."""

from tensmith.base.text import printable
from tensmith.profiling.records import Call, Profile, merged, merged_by, ratio
from tensmith.profiling.text import (
    COLUMNS,
    OUTSIDE,
    aligned,
    amount_text,
    csv_text,
    machine_text,
    nodes_text,
    shapes_text,
    time_text,
)

_HEADINGS = ("Time us", "Share", *(heading for heading, *_ in COLUMNS))
_CSV_FIGURES = (
    *("count", "duration_us", "share", "busy_us", "flops", "bytes"),
    *("gflops", "gbps", "peak_share", "bandwidth_share"),
)


def table(profile: Profile, grouped: bool, limit: int | None) -> str:
    metrics = list(profile.metrics)

    def row(name: str, call: Call, described: bool = False) -> list[str]:
        counted = (amount_text(call.metrics[each]) if each in call.metrics else "-" for each in metrics)
        description = [shapes_text(call), nodes_text(call.nodes)] if described else ["", ""]
        figures = (text(value(call)) for _, _, value, text in COLUMNS)
        return [name, f"{call.duration_us:,.1f}", f"{call.share:.1%}", *figures, *counted, *description]

    def time_row(name: str, time_us: float) -> list[str]:
        cells = [name, f"{time_us:,.1f}", f"{ratio(time_us, profile.total_us):.1%}"]
        return cells + [""] * (len(_HEADINGS) + len(metrics))

    listed = merged_by(profile, lambda call: (call.kernel, call.shapes)) if grouped else profile.calls
    calls = sorted(listed, key=lambda call: -call.duration_us)
    rows = [["Call", *_HEADINGS, *metrics, "Shapes", "Nodes"]]
    rows += [row(call.name, call, described=True) for call in calls[:limit]]
    if rest := calls[len(rows) - 1 :]:
        rows.append(row(f"({len(rest)} more)", merged(rest, profile)))
    rows.append(row("(all kernels)", merged(calls, profile)))
    rows += [time_row(OUTSIDE, profile.outside_us), time_row("(total)", profile.total_us)]
    times = profile.run_times_us
    heading = (
        f"{profile.name}: {time_text(profile.total_us)} a run ({len(times)} runs, from "
        f"{time_text(min(times))} to {time_text(max(times))}), arena {amount_text(profile.arena_bytes, 'B')}"
    )
    return "\n".join([printable(heading), printable(machine_text(profile)), "", *aligned(rows, (0, -2, -1))])


def csv(profile: Profile) -> str:
    metrics = list(profile.metrics)
    rows: list[list[str | float | None]] = [["name", "nodes", "shapes", *_CSV_FIGURES, *metrics]]
    for call in profile.calls:
        figures = (getattr(call, name) for name in _CSV_FIGURES)
        rows.append(
            [call.name, " | ".join(call.nodes), shapes_text(call), *figures, *map(call.metrics.get, metrics)]
        )
    outside = {"duration_us": profile.outside_us, "share": ratio(profile.outside_us, profile.total_us)}
    rows.append([OUTSIDE, "", "", *map(outside.get, _CSV_FIGURES), *[None] * len(metrics)])
    return csv_text(rows)
