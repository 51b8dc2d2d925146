"""The table of calls. Each cell keeps the value that it is sorted by."""

from tensmith.profiling.page.markup import Markup, tag
from tensmith.profiling.page.palette import Palette
from tensmith.profiling.records import Call, Profile, ratio
from tensmith.profiling.text import COLUMNS, OUTSIDE, amount_text, nodes_text, shapes_text


def calls_table(profile: Profile, palette: Palette) -> Markup:
    metrics = list(profile.metrics)
    longest = max((call.share for call in profile.calls), default=0)
    headings = [
        _heading("#", "place in the program"),
        _heading("Call", "the fused operators", "text"),
        _heading("Nodes", "in the source model", "text"),
        _heading("Time µs", "in one run", aria_sort="descending"),
        _heading("Share", "of the run"),
        *(_heading(name, meaning) for name, meaning, _, _ in COLUMNS),
        *(_heading(name, "from a collector") for name in metrics),
        _heading("Shapes", "the operands, and the result", "text"),
    ]

    def row(place: int, call: Call) -> Markup:
        figures = ((value(call), text) for _, _, value, text in COLUMNS)
        counted = (call.metrics.get(name) for name in metrics)
        bar = f"--bar:{ratio(call.share, longest):.0%}"
        return tag(
            "tr",
            tag("td", str(place), data_value=place),
            tag("td", tag("i"), call.name, class_="text"),
            tag("td", _nodes(call), class_="text detail nodes", title="".join(call.nodes[:1])),
            tag("td", f"{call.duration_us:,.1f}", data_value=call.duration_us),
            tag("td", f"{call.share:.1%}", data_value=call.share, class_="share", style=bar),
            (tag("td", text(value), data_value=value) for value, text in figures),
            (tag("td", "-" if each is None else amount_text(each), data_value=each or 0) for each in counted),
            tag("td", shapes_text(call).replace("->", "→"), class_="text detail"),
            class_=palette.css_class(call),
            data_call=place,
        )

    def footer(name: str, time_us: float) -> Markup:
        times = tag("td", f"{time_us:,.1f}"), tag("td", f"{ratio(time_us, profile.total_us):.1%}")
        rest = tag("td", colspan=len(headings) - 5)
        return tag("tr", tag("td"), tag("td", name, class_="text", colspan=2), times, rest)

    slowest_first = sorted(enumerate(profile.calls), key=lambda pair: -pair[1].duration_us)
    return tag(
        "table",
        tag("thead", tag("tr", headings)),
        tag("tbody", (row(*pair) for pair in slowest_first)),
        tag("tfoot", footer(OUTSIDE, profile.outside_us), footer("(total)", profile.total_us)),
        id="calls",
    )


def _heading(name: str, meaning: str, class_: str | None = None, aria_sort: str | None = None) -> Markup:
    return tag("th", tag("button", name, title=meaning), class_=class_, aria_sort=aria_sort)


def _nodes(call: Call) -> str:
    if len(call.nodes) < 2:
        return nodes_text(call.nodes)
    return tag(
        "details", tag("summary", nodes_text(call.nodes)), (tag("div", each) for each in call.nodes[1:])
    )
