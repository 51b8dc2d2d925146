"""The interface of counters that are read around each kernel call."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tensmith.base.errors import InputError, UnsupportedError


@dataclass(frozen=True)
class Device:
    """Where kernels run. `thread_ids` are Linux's: the calling thread's, and then the pool's workers'."""

    name: str  # "cpu", or such as "cuda:0"
    thread_ids: tuple[int, ...]


class MetricCollector(ABC):
    """Measures something other than time for each call.

    A profile calls `setup` once, `start` and `stop` around each kernel call, and then `close`, whatever was
    raised. All four run on the thread that called `profile`, in runs that are not timed.
    """

    def setup(self, devices: Sequence[Device]) -> None:
        """Acquire what is needed to measure `devices`."""

    @abstractmethod
    def start(self) -> None:
        """A call is about to begin."""

    @abstractmethod
    def stop(self) -> Mapping[str, float]:
        """The amount of each metric since `start`."""

    def close(self) -> None:
        """Release what `setup` acquired, even if it failed halfway."""


def cpu_threads(devices: Sequence[Device]) -> list[int]:
    """For a CPU's counters, which around a GPU's kernel would count only the wait for it."""
    if gpus := [device.name for device in devices if device.name.startswith("cuda")]:
        raise UnsupportedError(f"perf and PAPI count a CPU's events, and the model is on {gpus[0]}")
    return [thread for device in devices for thread in device.thread_ids]


def checked_events(events: Iterable[str], example: str) -> tuple[str, ...]:
    names = tuple(events) if isinstance(events, Iterable) and not isinstance(events, str) else ()
    if not names or not all(isinstance(name, str) and name and name.isprintable() for name in names):
        raise InputError(f"events must be a list of names, such as [{example!r}], not {events!r}")
    return tuple(dict.fromkeys(names))
