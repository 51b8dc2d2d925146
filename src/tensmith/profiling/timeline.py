"""The median run as lanes of work, and in the Trace Event format that Perfetto and Chrome open."""

import json
from itertools import accumulate

from tensmith.profiling.records import Profile, Timeline
from tensmith.profiling.text import shapes_text


def lanes(profile: Profile) -> dict[int, str]:
    """The name of each thread, including any that had nothing to do."""
    first = "caller" if profile.machine.device == "cpu" else profile.machine.device
    worked = (thread for launch in profile.timeline.launches for thread, _, _ in launch.busy)
    threads = sorted({0, *range(profile.machine.threads), *worked})
    return {thread: f"worker {thread}" if thread else first for thread in threads}


def live_bytes(timeline: Timeline) -> list[int]:
    """How much of the arena is in use during each launch."""
    changes = [0] * (len(timeline.launches) + 1)
    for buffer in timeline.buffers:
        changes[buffer.first_launch] += buffer.bytes
        changes[buffer.last_launch + 1] -= buffer.bytes
    return list(accumulate(changes[:-1]))


def trace_events(profile: Profile) -> str:
    timeline = profile.timeline
    events: list[dict[str, object]] = []

    def add(phase: str, name: str, thread: int, arguments: dict[str, object], **fields: object) -> None:
        events.append({"ph": phase, "name": name, "pid": 1, "tid": thread + 1, "args": arguments, **fields})

    add("M", "process_name", 0, {"name": profile.name})
    for thread, name in lanes(profile).items():
        add("M", "thread_name", thread, {"name": name})
    add("X", "run", 0, {}, cat="run", ts=0, dur=timeline.duration_us)
    for launch, live in zip(timeline.launches, live_bytes(timeline)):
        call = profile.calls[launch.call]
        facts = {"nodes": call.nodes, "shapes": shapes_text(call), "gflops": call.gflops, **call.metrics}
        for thread, start, end in launch.busy:
            add("X", call.name, thread, facts, cat="kernel", ts=start, dur=round(end - start, 3))
        add("C", "arena", 0, {"bytes": live}, ts=launch.start_us)
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"})
