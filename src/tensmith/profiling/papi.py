"""Counters from PAPI."""

import ctypes
import threading
from collections.abc import Iterable, Sequence
from functools import partial

from tensmith.base.errors import ClosedError
from tensmith.base.resources import Resource, close_all
from tensmith.profiling.collector import Device, MetricCollector, checked_events, cpu_threads
from tensmith.profiling.papi_library import papi
from tensmith.runtime.cpu.on_workers import visit_workers


class PapiCollector(MetricCollector):
    """Sums PAPI's preset or native events over the calling thread and every pool thread."""

    def __init__(self, events: Iterable[str] = ("perf::TASK-CLOCK", "perf::PAGE-FAULTS")) -> None:
        self.events = checked_events(events, "PAPI_TOT_CYC")
        self._papi = papi()
        self._papi.check(self.events)
        self._resources: list[Resource] = []
        # For each thread: its event set, and the counts at the last `start` and `stop`.
        self._sets: list[tuple[int, ctypes.Array[ctypes.c_longlong], ctypes.Array[ctypes.c_longlong]]] = []

    @staticmethod
    def available_events() -> list[str]:
        """The presets and the kernel's software events that this process can count."""
        return papi().available_events()

    def setup(self, devices: Sequence[Device]) -> None:
        thread_ids = cpu_threads(devices)
        if unreached := [each for each in thread_ids if not self._open(each)]:
            visit_workers(unreached, lambda: self._open(threading.get_native_id()))

    def start(self) -> None:
        if not self._sets:
            raise ClosedError("the collector is not set up")
        for event_set, before, _ in self._sets:
            self._papi.read(event_set, before)

    def stop(self) -> dict[str, float]:
        for event_set, _, after in self._sets:
            self._papi.read(event_set, after)
        return {
            name: sum(after[place] - before[place] for _, before, after in self._sets)
            for place, name in enumerate(self.events)
        }

    def close(self) -> None:
        resources, self._resources, self._sets = self._resources, [], []
        close_all(resource.close for resource in resources)

    def _open(self, thread_id: int) -> bool:
        event_set = self._papi.open(self.events, thread_id)
        if event_set is not None:
            counts = ctypes.c_longlong * len(self.events)
            self._resources.append(Resource("counters", partial(self._papi.close, event_set)))
            self._sets.append((event_set, counts(), counts()))
        return event_set is not None
