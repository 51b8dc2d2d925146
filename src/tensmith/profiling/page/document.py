"""Puts the page together."""

import base64
import hashlib
import html
from importlib.resources import files

from tensmith.profiling.page.calls import calls_table
from tensmith.profiling.page.markup import Markup, tag
from tensmith.profiling.page.palette import Palette
from tensmith.profiling.page.roofline import roofline
from tensmith.profiling.page.strips import strips
from tensmith.profiling.records import Call, Profile, merged, ratio
from tensmith.profiling.text import OUTSIDE, amount_text, machine_text, time_text
from tensmith.profiling.timeline import live_bytes


def document(profile: Profile) -> str:
    style, script = (
        Markup(files(__package__).joinpath(name).read_text("utf-8")) for name in ("page.css", "page.js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    palette = Palette(profile)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{profile.name} · Tensmith profile"),
        tag("style", style),
    )
    search = tag("input", id="filter", type="search", placeholder="Filter by call, shape or node")
    body = tag(
        "body",
        tag("header", tag("h1", profile.name), tag("p", machine_text(profile))),
        tag("div", _tiles(profile), class_="tiles"),
        tag(
            "div",
            _section("Time by kind", "", _kinds(profile, palette)),
            _section(
                "Roofline",
                "Larger dots take longer. Cached data can beat the slope.",
                roofline(profile, palette),
            ),
            class_="pair",
        ),
        _section(
            "Timeline and arena",
            "The median run. Boxes are temporaries, and the line is their sum. "
            "Drag to zoom; double-click to reset.",
            *strips(profile, palette),
        ),
        _section(
            "Calls",
            [tag("span", id="matches"), search],
            tag("div", calls_table(profile, palette), class_="scroll"),
        ),
        tag("div", id="tip", hidden=""),
        tag("script", script),
    )
    # As ASCII, the page survives being saved in whatever encoding.
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n".encode(
        "ascii", "xmlcharrefreplace"
    ).decode()


def notebook_frame(profile: Profile) -> str:
    """A frame keeps the page's styles and script apart from the notebook's."""
    page = html.escape(document(profile))
    return (
        f'<iframe srcdoc="{page}" sandbox="allow-scripts" style="width:100%;height:900px;border:0"></iframe>'
    )


def _section(title: str, aside: str | list[Markup], *contents: Markup) -> Markup:
    return tag(
        "section", tag("div", tag("h2", title), tag("div", aside, class_="note"), class_="title"), contents
    )


def _tiles(profile: Profile) -> list[Markup]:
    kernels, times = merged(profile.calls, profile), profile.run_times_us
    gflops = ratio(kernels.flops, 1e3 * profile.total_us)
    peak_share = ratio(gflops, profile.machine.peak_gflops)
    busy = ratio(kernels.busy_us, profile.total_us)
    most_live = amount_text(max(live_bytes(profile.timeline), default=0), "B")
    tiles = (
        (
            "One run",
            time_text(profile.total_us),
            f"{len(times)} runs, {time_text(min(times))} to {time_text(max(times))}",
        ),
        (
            "In kernels",
            f"{kernels.share:.1%}",
            f"{kernels.count:,g} launches, {time_text(profile.outside_us)} outside",
        ),
        ("Of FMA peak", f"{peak_share:.0%}", f"{amount_text(kernels.flops, 'FLOP')} at {gflops:.1f} GFLOP/s"),
        ("Busy threads", f"{busy:.2f}", f"of {profile.machine.threads}, on average")
        if profile.machine.device == "cpu"
        else ("Device", profile.machine.device, "each kernel timed alone"),
        ("Arena", amount_text(profile.arena_bytes, "B"), f"at most {most_live} live"),
    )
    return [tag("div", tag("span", name), tag("b", value), tag("span", note)) for name, value, note in tiles]


def _kinds(profile: Profile, palette: Palette) -> Markup:
    longest = max([profile.outside_us, *(kind.duration_us for kind in palette.coloured)])

    def row(name: str, colour: str, time_us: float, kind: Call | None = None) -> Markup:
        return tag(
            "tr",
            tag("td", tag("i"), name, class_="text"),
            tag("td", class_="bar", style=f"--bar:{ratio(time_us, longest):.1%}"),
            tag("td", time_text(time_us)),
            tag("td", f"{ratio(time_us, profile.total_us):.1%}"),
            tag("td", f"{kind.count:g}" if kind else ""),
            tag("td", f"{kind.peak_share:.0%}" if kind else ""),
            class_=colour,
        )

    rows = [row(kind.name, palette.css_class(kind), kind.duration_us, kind) for kind in palette.coloured]
    if palette.others:
        rest = merged(palette.others, profile)
        rows.append(row(f"({len(palette.others)} more)", "other", rest.duration_us, rest))
    rows.append(row(OUTSIDE, "outside", profile.outside_us))
    headings = (tag("th", name) for name in ("", "", "Time", "Share", "Count", "Peak"))
    return tag("table", tag("tr", headings), rows, id="kinds")
