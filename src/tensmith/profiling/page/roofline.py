"""Plots each call's rate against its arithmetic intensity, under the machine's two limits."""

import math
from collections.abc import Iterator, Sequence

from tensmith.profiling.page.markup import Markup, tag
from tensmith.profiling.page.palette import Palette
from tensmith.profiling.records import Profile

_WIDTH, _HEIGHT = 620, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, _WIDTH - 16, 10, _HEIGHT - 36


class _LogAxis:
    def __init__(self, values: Sequence[float], start: int, end: int) -> None:
        self._low, self._high = math.log10(min(values)) - 0.3, math.log10(max(values)) + 0.3
        self._start, self._end = start, end

    def at(self, exponent: float) -> float:
        return self._start + (self._end - self._start) * (exponent - self._low) / (self._high - self._low)

    def __call__(self, value: float) -> float:
        return self.at(math.log10(value))

    def ticks(self) -> Iterator[tuple[float, str]]:
        for exponent in range(math.ceil(self._low), math.floor(self._high) + 1):
            yield self.at(exponent), f"{float(f'1e{exponent}'):g}"


def roofline(profile: Profile, palette: Palette) -> Markup:
    peak, bandwidth = profile.machine.peak_gflops, profile.machine.bandwidth_gbps
    if not (peak and bandwidth):
        return tag("p", "The machine's limits were not measured.", class_="note")
    ridge = peak / bandwidth
    # A logarithmic plot has no place for a call that only moves data.
    points = [
        (at, call) for at, call in enumerate(profile.calls) if call.gflops and call.flops and call.bytes
    ]
    intensities = [ridge / 10, ridge * 10, *(call.flops / call.bytes for _, call in points)]
    least = min(intensities)
    x = _LogAxis(intensities, _LEFT, _RIGHT)
    y = _LogAxis([least * bandwidth, peak, *(call.gflops for _, call in points)], _BOTTOM, _TOP)

    parts = []
    for at, text in x.ticks():
        parts.append(tag("line", x1=at, x2=at, y1=_TOP, y2=_BOTTOM, class_="grid"))
        parts.append(tag("text", text, x=at, y=_BOTTOM + 14, text_anchor="middle"))
    for at, text in y.ticks():
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=at, y2=at, class_="grid"))
        parts.append(tag("text", text, x=_LEFT - 6, y=at + 4, text_anchor="end"))
    (x0, y0), (x1, y1) = (_LEFT, y(least * bandwidth / 2)), (x(ridge), y(peak))
    angle = math.degrees(math.atan2(y1 - y0, x1 - x0))
    slope = f"translate({(3 * x0 + x1) / 4} {(3 * y0 + y1) / 4}) rotate({angle})"
    upright = f"translate(12 {(_TOP + _BOTTOM) / 2}) rotate(-90)"
    parts += [
        tag("path", d=f"M{x0} {y0}L{x1} {y1}H{_RIGHT}V{_BOTTOM}H{x0}Z", class_="reachable"),
        tag("path", d=f"M{x0} {y0}L{x1} {y1}H{_RIGHT}", class_="roof"),
        tag("text", f"memory {bandwidth:.1f} GB/s", y=-6, transform=slope, text_anchor="middle"),
        tag("text", f"FMA peak {peak:.0f} GFLOP/s", x=_LEFT + 6, y=y1 - 6),
        tag("path", d=f"M{_LEFT} {y1}H{x1}", class_="roof guide"),
        tag("text", "FLOP per byte", x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 4, text_anchor="middle"),
        tag("text", "GFLOP/s", transform=upright, text_anchor="middle"),
    ]
    largest = max((call.duration_us for _, call in points), default=0) or 1
    for place, call in sorted(points, key=lambda point: -point[1].duration_us):  # small ones stay on top
        centre = {"cx": x(call.flops / call.bytes), "cy": y(call.gflops)}
        radius = 2.5 + 6.5 * math.sqrt(call.duration_us / largest)
        parts.append(tag("circle", **centre, r=radius, class_=palette.css_class(call), data_call=place))
    return tag("svg", parts, id="roofline", viewBox=f"0 0 {_WIDTH} {_HEIGHT}", aria_label="Roofline plot")
