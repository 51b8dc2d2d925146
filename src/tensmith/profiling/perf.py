"""Counters from Linux's `perf_event_open`."""

import errno
import os
import struct
from collections.abc import Iterable, Sequence
from functools import partial

from tensmith.base.errors import ClosedError, InputError, UnsupportedError
from tensmith.base.resources import Resource, close_all
from tensmith.profiling.collector import Device, MetricCollector, checked_events, cpu_threads
from tensmith.profiling.perf_events import (
    TOO_MANY,
    advice,
    available_events,
    enable,
    event_code,
    open_event,
    refusal,
    working_events,
)


class PerfCollector(MetricCollector):
    """Sums events over the calling thread and every pool thread. The clocks count nanoseconds."""

    def __init__(self, events: Iterable[str] = ("task-clock", "page-faults")) -> None:
        self.events = checked_events(events, "task-clock")
        for name in self.events:
            if event_code(name) is None:
                raise InputError(f"unknown perf event {name!r}; choose another. {working_events()}")
            if error := refusal(name):
                raise UnsupportedError(
                    f"cannot count perf event {name!r}: {advice(error)}. {working_events()}"
                )
        self._reading = struct.Struct(f"=8x{2 + len(self.events)}Q")
        self._counters: list[Resource] = []
        self._leaders: list[int] = []  # one group for each thread, so that one read gives all its events
        self._before: list[bytes] = []

    @staticmethod
    def available_events() -> list[str]:
        """The named events that this process can count."""
        return available_events()

    def setup(self, devices: Sequence[Device]) -> None:
        for thread_id in cpu_threads(devices):
            leader = self._open(self.events[0], thread_id, -1)
            self._leaders.append(leader)
            for name in self.events[1:]:
                self._open(name, thread_id, leader)
            enable(leader)

    def start(self) -> None:
        if not self._leaders:
            raise ClosedError("the collector is not set up")
        self._before = [os.read(leader, self._reading.size) for leader in self._leaders]

    def stop(self) -> dict[str, float]:
        after = [os.read(leader, self._reading.size) for leader in self._leaders]
        enabled, running, *counts = (
            now - then for now, then in zip(self._sums(after), self._sums(self._before))
        )
        if running < enabled:  # the counts would cover only part of the call
            raise UnsupportedError(f"cannot count {', '.join(self.events)} all the time: {TOO_MANY}")
        return dict(zip(self.events, counts))

    def close(self) -> None:
        counters, self._counters, self._leaders = self._counters, [], []
        close_all(counter.close for counter in counters)

    def _open(self, name: str, thread_id: int, leader: int) -> int:
        try:
            descriptor = open_event(name, thread_id, leader)
        except OSError as error:
            reason = TOO_MANY if leader >= 0 and error.errno == errno.EINVAL else advice(error)
            raise UnsupportedError(f"cannot count perf event {name!r}: {reason}") from None
        self._counters.append(Resource("counters", partial(os.close, descriptor)))
        return descriptor

    def _sums(self, readings: list[bytes]) -> list[int]:
        return [sum(column) for column in zip(*map(self._reading.unpack, readings))]
