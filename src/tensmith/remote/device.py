"""What a session's process needs from the device that it fronts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tensmith.api.timing import Timing
from tensmith.base.errors import UnsupportedError
from tensmith.base.target import Target
from tensmith.runtime.signature import TensorInfo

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


@dataclass(frozen=True)
class Description:
    target: Target
    threads: int
    scratchpad_bytes: int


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


class DeviceTensor(ABC):
    """An array that stays on the device."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @abstractmethod
    def read(self) -> NDArray[Any]:
        """The values, which need only stay valid until the next use of the device."""

    @abstractmethod
    def close(self) -> None: ...


Feeds = Mapping[str, NDArray[Any] | DeviceTensor]


class Program(ABC):
    """A loaded artifact. It checks what it is fed, as `Model.run` does."""

    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    functions: Sequence[str]
    threads: int

    @abstractmethod
    def run(self, feeds: Feeds, outputs: Sequence[str] | None, keep: bool) -> Sequence[Any]:
        """Arrays or, with `keep`, `DeviceTensor`s."""

    @abstractmethod
    def benchmark(self, feeds: Feeds, plan: BenchmarkPlan) -> Timing:
        """Time runs by the device's own clock, leaving out all transfers."""

    def profile(self, feeds: Feeds, plan: ProfilePlan) -> "Report":
        raise UnsupportedError("this device cannot profile")

    def call(self, function: object, arguments: Sequence[object], keep: bool) -> object:
        """A value is an array, a `DeviceTensor` (as results are with `keep`), a tuple or a function.

        A function is one of the names in `functions`, or any other object that an earlier call returned.
        """
        raise UnsupportedError("this device cannot call functions by name")

    @abstractmethod
    def close(self) -> None: ...


class Device(ABC):
    """Lives for one session, and is used by one thread. Making one acquires nothing."""

    @abstractmethod
    def resources(self) -> Sequence[tuple[str, Acquire]]:
        """What a session holds, by name. They are entered in this order, and left in reverse."""

    @abstractmethod
    def describe(self) -> Description:
        """Called once the resources are held, as is all below."""

    @abstractmethod
    def load(self, path: Path, threads: int | None) -> Program:
        """The file may be unlinked as soon as this returns."""

    @abstractmethod
    def store(self, array: NDArray[Any], scratchpad: bool) -> DeviceTensor:
        """A copy of `array` in the buffer pool, or in the scratchpad."""
