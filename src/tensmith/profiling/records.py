"""What a profile holds. It is plain data, so it can be stored, or measured on another machine."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from tensmith.runtime.trace import TracedBuffer


@dataclass(frozen=True)
class Machine:
    """A CPU, and what `threads` of its threads were measured to reach; or a GPU, and its rated limits."""

    name: str
    threads: int
    peak_gflops: float  # float32 multiply-adds, each counted as two
    bandwidth_gbps: float  # gigabytes a second, read from main memory
    device: str = "cpu"  # or such as "cuda:0"


@dataclass(frozen=True)
class Call:
    """One place in the program. The figures are for one run, summed over its `count` launches."""

    name: str
    kernel: str
    nodes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]  # of the operands, and then the result
    dtypes: tuple[str, ...]
    count: float
    duration_us: float
    busy_us: float  # summed over the threads
    flops: float
    bytes: float
    metrics: dict[str, float]
    share: float = 0.0  # this and the following are set by `rated`
    gflops: float = 0.0
    gbps: float = 0.0
    peak_share: float = 0.0
    bandwidth_share: float = 0.0

    def rated(self, total_us: float, machine: Machine) -> "Call":
        gflops, gbps = (ratio(amount, 1e3 * self.duration_us) for amount in (self.flops, self.bytes))
        return replace(
            self,
            share=ratio(self.duration_us, total_us),
            gflops=gflops,
            gbps=gbps,
            peak_share=ratio(gflops, machine.peak_gflops),
            bandwidth_share=ratio(gbps, machine.bandwidth_gbps),
        )


@dataclass(frozen=True)
class Launch:
    call: int  # its place in `Profile.calls`
    start_us: float
    end_us: float
    busy: tuple[tuple[int, float, float], ...]  # (thread, start, end); thread 0 is the caller


@dataclass(frozen=True)
class Timeline:
    """The median run. Times count from its start."""

    duration_us: float
    launches: tuple[Launch, ...]
    buffers: tuple[TracedBuffer, ...]


@dataclass(frozen=True, repr=False)
class Profile:
    name: str
    machine: Machine
    total_us: float
    run_times_us: tuple[float, ...]
    calls: tuple[Call, ...]  # in order of first launch
    timeline: Timeline

    @property
    def outside_us(self) -> float:
        """The time between kernels and around them: checking inputs, allocating outputs, and the VM."""
        return self.total_us - sum(call.duration_us for call in self.calls)

    @property
    def arena_bytes(self) -> int:
        return max((buffer.offset + buffer.bytes for buffer in self.timeline.buffers), default=0)

    @property
    def metrics(self) -> dict[str, float]:
        """Each collected metric, summed over the calls."""
        return _summed_metrics(self.calls)


def ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0


def merged(calls: Sequence[Call], profile: Profile) -> Call:
    """The sum of some of a profile's calls, described as the first is."""
    first = calls[0] if calls else Call("", "", (), (), (), 0, 0, 0, 0, 0, {})
    return replace(
        first,
        nodes=tuple(dict.fromkeys(node for call in calls for node in call.nodes)),
        count=sum(call.count for call in calls),
        duration_us=sum(call.duration_us for call in calls),
        busy_us=sum(call.busy_us for call in calls),
        flops=sum(call.flops for call in calls),
        bytes=sum(call.bytes for call in calls),
        metrics=_summed_metrics(calls),
    ).rated(profile.total_us, profile.machine)


def merged_by(profile: Profile, key: Callable[[Call], Hashable]) -> list[Call]:
    """The sum of each group of calls that have the same `key`."""
    groups: dict[Hashable, list[Call]] = {}
    for call in profile.calls:
        groups.setdefault(key(call), []).append(call)
    return [merged(calls, profile) for calls in groups.values()]


def _summed_metrics(calls: Iterable[Call]) -> dict[str, float]:
    sums: dict[str, float] = {}
    for call in calls:
        for name, amount in call.metrics.items():
            sums[name] = sums.get(name, 0) + amount
    return sums
