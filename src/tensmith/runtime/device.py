"""What the driver asks of a place where code runs: to allocate, copy, load and launch.

A *tensor* here is a dense array of the host's, or one of this device's `DeviceTensor`s.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tensmith.base.errors import UnsupportedError
from tensmith.base.target import Target
from tensmith.runtime.artifact import Artifact
from tensmith.runtime.heap import Heap
from tensmith.runtime.manifest import Manifest

if TYPE_CHECKING:
    from tensmith.runtime.driver import Driver
    from tensmith.runtime.marshalling import Packed

Words: TypeAlias = Any  # integers to be read and written by index, such as a `memoryview`


class Refusal(MemoryError):
    """A device's reason for giving no memory. The driver adds which tensor needed it."""


class Vm(ABC):
    """What one run has to itself: the VM's registers, an arena and a heap."""

    registers: Words
    failure: Words  # the run's `Failure` record
    heap: Heap
    threads = 0  # that the arena is laid out for. While it is 0, no run skips its prologue
    arena_bytes = 0
    seed: int | None = None  # for random operators that have none, if it is set before the first run
    # Each runs from a position, and gives the `Status`. They are attributes, so native code needs no wrapper.
    prepare: Callable[[int], int]  # a straight function's prologue
    launch: Callable[[int], int]  # until the VM is done, has failed, or needs the host

    @abstractmethod
    def supply(self, temporaries: int, scratch: int, threads: int, held: int) -> None:
        """Make the arena this large, for a run that has `held` bytes elsewhere, or raise a `Refusal`."""

    @abstractmethod
    def grow_heap(self, wanted: int) -> None:
        """Raise the heap's limit by at least this much, or raise a `Refusal`."""

    @abstractmethod
    def open_frame(self, packed: "Packed", threads: int) -> int:
        """The address of the record of a procedure's arguments, copied to the device if need be."""

    @abstractmethod
    def close(self) -> None: ...

    def close_frame(self) -> None:
        """The procedure's result has been taken, or there is none."""

    def settle(self, register: int) -> None:
        """A run with new shapes has ended. `register` holds how much of the arena it used."""

    def start_workers(self) -> None:
        """Serve `NEEDS_WORKERS`."""

    def after_fork(self) -> None:
        """Another thread of the parent was using this, and may have left it half changed."""


class LoadedCode(ABC):
    """An artifact's code and weights, on a device."""

    address: int  # of the image
    scratchpad = 0, 0  # its address and each thread's share, on a device that lends one

    @abstractmethod
    def open_vm(self) -> Vm: ...


class Allocator(ABC):
    """Where a run's tensors live."""

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        """A tensor for a result."""

    @abstractmethod
    def address_of(self, tensor: Any, /) -> int:
        """Where kernels find a tensor. An array that they cannot reach is copied to the device."""

    def unwritable(
        self, donated: Sequence[int], tensors: Sequence[Any], starts: list[int], /
    ) -> Collection[int]:
        """Which of the `donated` among a run's inputs it must not update in place."""
        return donated


class Device(ABC):
    name = "cpu"  # or a GPU's, such as "cuda:0"

    @abstractmethod
    def load(self, artifact: Artifact, threads: int | None, stack: ExitStack) -> LoadedCode:
        """Refuse code that it cannot run. `stack` owns what this takes."""

    @abstractmethod
    def share(self, threads: int | None, /) -> int:
        """The threads that a model gets if it asks for this many, or for the default."""

    @abstractmethod
    def driver(self, manifest: Manifest, vm: Any, /) -> "Driver":
        """For one of the VMs that its code has opened."""

    def worker_ids(self, threads: int) -> list[int]:
        """The system's ids of this process's other threads that a run would use."""
        return []


def require_runnable(artifact: Artifact, own: Target, problem: str) -> None:
    """`own` is the device's target, and `problem` what the device lacks, if anything."""
    target = artifact.manifest.target
    if problem := f"this CPU is {own.architecture}" if target.architecture != own.architecture else problem:
        raise UnsupportedError(
            f"{artifact.name} was compiled for {target.name}, but {problem}; "
            f"to run it here, compile the model for the target '{own.name}'"
        )
