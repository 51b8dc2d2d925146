"""What a session's process needs from the device that it fronts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tensmith.api.timing import Timing
from tensmith.base.target import Target
from tensmith.remote.scratchpad import Scratchpad
from tensmith.runtime.executable import Executable
from tensmith.runtime.values import Closure

if TYPE_CHECKING:
    from tensmith.profiling import Report

Acquire = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class DeviceSettings:
    """The server's options that concern the device."""

    target: Target
    runner: str | None
    threads: int | None
    scratchpad_bytes: int
    gpu: str | None = None  # its name, if the target is one


@dataclass(frozen=True)
class BenchmarkPlan:
    """The options of `Model.benchmark`, checked."""

    seconds: float
    repeats: int | None
    warmup: int | None
    min_repeat_ms: float
    flush_cache: bool


@dataclass(frozen=True)
class ProfilePlan:
    """The options of `Model.profile`, checked. Each collector is "perf" or "papi", with its events."""

    collectors: Sequence[tuple[str, Sequence[str]]]
    runs: int | None
    warmup: int | None


@dataclass(eq=False)
class KeptTensor:
    """An array that stays on the device."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    read: Callable[[], NDArray[Any]]  # the values need only stay valid until the next use of the device
    close: Callable[[], object]


Feeds = Mapping[str, NDArray[Any] | KeptTensor]


class ServedModel(ABC):
    """A loaded artifact, which `stack` owns."""

    def __init__(self, executable: Executable, stack: ExitStack) -> None:
        self.executable, self.close = executable, stack.close
        self.inputs, self.outputs, self.threads = executable.inputs, executable.outputs, executable.threads
        self.functions = list(executable.manifest.functions)

    @abstractmethod
    def run(self, feeds: Feeds, outputs: Sequence[str] | None, keep: bool) -> Sequence[Any]:
        """Arrays or, with `keep`, `KeptTensor`s."""

    @abstractmethod
    def benchmark(self, feeds: Feeds, plan: BenchmarkPlan) -> Timing:
        """Time runs by the device's own clock, leaving out all transfers."""

    @abstractmethod
    def profile(self, feeds: Feeds, plan: ProfilePlan) -> "Report": ...

    @abstractmethod
    def call(self, function: object, arguments: Sequence[object], keep: bool) -> object:
        """A value is an array, a `KeptTensor` (as results are with `keep`), a tuple or a function.

        A function is one of the names in `functions`, or any other object that an earlier call returned.
        """


def as_values(value: object, tensor: Callable[[object], object] = lambda x: x) -> Any:
    """What the runtime takes for one of the values that `ServedModel.call` describes."""
    if isinstance(value, tuple):
        return tuple(as_values(each, tensor) for each in value)
    return Closure(value) if isinstance(value, str) else tensor(value)


class ServedDevice(ABC):
    """Lives for one session, and is used by one thread. Making one acquires nothing."""

    threads: int  # once the resources are held, as they are for all but `resources`

    def __init__(self, settings: DeviceSettings) -> None:
        self.settings, self.scratchpad = settings, Scratchpad(settings.scratchpad_bytes)

    @abstractmethod
    def resources(self) -> Sequence[tuple[str, Acquire]]:
        """What a session holds, by name. They are entered in this order, and left in reverse."""

    @abstractmethod
    def load(self, path: Path, threads: int | None) -> ServedModel:
        """The file may be unlinked as soon as this returns."""

    @abstractmethod
    def store(self, array: NDArray[Any], scratchpad: bool) -> KeptTensor:
        """A copy of `array` in the buffer pool, or in the scratchpad."""
