"""The threads' lanes and the arena's map, on one time axis. The drawings' units are microseconds."""

from collections.abc import Iterable

from tensmith.profiling.page.markup import Markup, tag
from tensmith.profiling.page.palette import Palette
from tensmith.profiling.records import Profile, ratio
from tensmith.profiling.text import amount_text, shape_text
from tensmith.profiling.timeline import lanes, live_bytes

_MAX_BARS = 20_000  # a browser is slow to draw more
_LANE_PIXELS, _LEAST_LANE_PIXELS, _ALL_LANES_PIXELS, _ARENA_PIXELS = 26, 13, 260, 110


def strips(profile: Profile, palette: Palette) -> list[Markup]:
    timeline = profile.timeline
    count = min(len(timeline.launches), max(_MAX_BARS // len(lanes(profile)), 1))
    whole = count == len(timeline.launches)
    end = timeline.duration_us if whole else timeline.launches[count - 1].end_us
    parts = [
        _threads(profile, palette, count, end),
        tag("div", tag("div"), tag("div", id="axis"), class_="strip"),
        _arena(profile, palette, count, end),
    ]
    if not whole:
        note = (
            f"These are the first {count:,} of {len(timeline.launches):,} launches. The trace has them all."
        )
        parts.append(tag("p", note, class_="note"))
    return parts


def _threads(profile: Profile, palette: Palette, count: int, end_us: float) -> Markup:
    names = lanes(profile)
    rows, busy = {thread: row for row, thread in enumerate(names)}, dict.fromkeys(names, 0.0)
    bars = []
    for launch in profile.timeline.launches[:count]:
        colour = palette.css_class(profile.calls[launch.call])
        for thread, start, end in launch.busy:
            busy[thread] += end - start
            box = {"x": start, "width": max(end - start, 0), "y": rows[thread] + 0.06, "height": 0.88}
            bars.append(tag("rect", **box, class_=colour, data_call=launch.call))
    labels = (tag("span", name, tag("b", f"{ratio(busy[each], end_us):.0%}")) for each, name in names.items())
    pixels = max(_LEAST_LANE_PIXELS, min(_LANE_PIXELS, _ALL_LANES_PIXELS // len(names))) * len(names)
    return _strip("timeline", labels, bars, end_us, len(names), pixels)


def _arena(profile: Profile, palette: Palette, count: int, end_us: float) -> Markup:
    """Each temporary is a box: as long as it lives, and as tall as it is, at its offset."""
    launches, size = profile.timeline.launches[:count], profile.arena_bytes
    parts = []
    for buffer in profile.timeline.buffers:
        if buffer.first_launch < count:
            first, last = launches[buffer.first_launch], launches[min(buffer.last_launch, count - 1)]
            description = f"{buffer.dtype} {shape_text(buffer.shape)}, {amount_text(buffer.bytes, 'B')}"
            parts.append(
                tag(
                    "rect",
                    x=first.start_us,
                    width=max(last.end_us - first.start_us, 0),
                    y=1 - ratio(buffer.offset + buffer.bytes, size),
                    height=ratio(buffer.bytes, size),
                    class_=palette.css_class(profile.calls[first.call]),
                    data_call=first.call,
                    data_buffer=description,
                )
            )
    steps = (
        f"H{launch.start_us:.3f}V{1 - ratio(live, size):.4f}"
        for launch, live in zip(launches, live_bytes(profile.timeline))
    )
    parts.append(tag("path", d=f"M0 1{''.join(steps)}H{end_us}", class_="live"))
    labels = [tag("span", tag("b", amount_text(size, "B"))), tag("span", "arena"), tag("span", tag("b", "0"))]
    return _strip("arena", labels, parts, end_us, 1, _ARENA_PIXELS)


def _strip(
    name: str, labels: Iterable[Markup], parts: list[Markup], width: float, height: int, pixels: int
) -> Markup:
    box = f"0 0 {width or 1} {height}"
    drawing = tag(
        "svg", parts, id=name, viewBox=box, preserveAspectRatio="none", height=pixels, aria_label=name
    )
    return tag("div", tag("div", labels, class_="labels"), drawing, class_=f"strip {name}")
