"""Reduces the launches of many runs to one report."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from tensmith.profiling.records import Call, Launch, Machine, Timeline
from tensmith.profiling.report import Report
from tensmith.runtime.trace import Trace, TracedCall

# A place in the program and its shapes, which may change from one turn of a loop to the next.
Site = tuple[int, tuple[tuple[int, ...], ...]]


def site_of(launch: TracedCall) -> Site:
    return launch.index, launch.shapes


def summarise(
    name: str, machine: Machine, runs: Sequence[Trace], metrics: Mapping[Site, Mapping[str, float]]
) -> Report:
    """Average the middle half of the runs. That ignores outliers as a median does, but its parts add up."""
    ranked = sorted(runs, key=_duration_us)
    middle = ranked[len(runs) // 4 : len(runs) - len(runs) // 4]
    total_us = sum(map(_duration_us, middle)) / len(middle)
    sites: dict[Site, list[TracedCall]] = defaultdict(list)
    for run in middle:
        for launch in run.calls:
            sites[site_of(launch)].append(launch)
    calls = tuple(
        _call(launches, len(middle), metrics.get(site, {})).rated(total_us, machine)
        for site, launches in sites.items()
    )
    timeline = _timeline(ranked[len(runs) // 2], {site: place for place, site in enumerate(sites)})
    return Report(name, machine, total_us, tuple(map(_duration_us, runs)), calls, timeline)


def _duration_us(run: Trace) -> float:
    return (run.end_ns - run.start_ns) / 1e3


def _call(launches: Sequence[TracedCall], runs: int, metrics: Mapping[str, float]) -> Call:
    def mean(total: int) -> float:
        return total / runs if total % runs else total // runs

    first = launches[0]
    return Call(
        name=first.name,
        kernel=first.kernel,
        nodes=first.nodes,
        shapes=first.shapes,
        dtypes=first.dtypes,
        count=mean(len(launches)),
        duration_us=mean(sum(launch.end_ns - launch.start_ns for launch in launches)) / 1e3,
        busy_us=mean(sum(end - start for launch in launches for _, start, end in launch.busy)) / 1e3,
        flops=mean(sum(launch.flops for launch in launches)),
        bytes=mean(sum(launch.bytes for launch in launches)),
        metrics=dict(metrics),
    )


def _timeline(run: Trace, places: Mapping[Site, int]) -> Timeline:
    def since_start(time_ns: int) -> float:
        return (time_ns - run.start_ns) / 1e3

    launches = tuple(
        Launch(
            places[site_of(launch)],
            since_start(launch.start_ns),
            since_start(launch.end_ns),
            tuple((thread, since_start(start), since_start(end)) for thread, start, end in launch.busy),
        )
        for launch in run.calls
    )
    return Timeline(_duration_us(run), launches, tuple(run.buffers))
