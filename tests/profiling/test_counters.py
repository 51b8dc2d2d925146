import ctypes.util
import errno
import mmap
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tensmith
from tensmith import InputError, UnsupportedError
from tensmith.profiling import Device, MetricCollector, PapiCollector, PerfCollector, perf_events
from tests.small_models import run_python
from tests.system import require

CLOCKS = {PerfCollector: "task-clock", PapiCollector: "perf::TASK-CLOCK"}
SWITCHES = {PerfCollector: "context-switches", PapiCollector: "perf::CONTEXT-SWITCHES"}


@pytest.fixture(params=[PerfCollector, PapiCollector])
def kind(request):
    require(perf_events.refusal("task-clock") is None, "perf_event_open is not permitted")
    if request.param is PapiCollector:
        require(ctypes.util.find_library("papi"), "libpapi-dev is not installed")
    return request.param


class Witness(MetricCollector):
    """Wraps a collector, and adds what the threads' own CPU clocks say of the same span."""

    def __init__(self, inner):
        self.inner, self.close = inner, inner.close

    def setup(self, devices):
        self.clocks = [
            ~thread << 3 | 6 for thread in devices[0].thread_ids
        ]  # as pthread_getcpuclockid has it
        self.inner.setup(devices)

    def start(self):
        self.before = [*map(time.clock_gettime_ns, self.clocks)]
        self.inner.start()

    def stop(self):
        counts = self.inner.stop()
        caller, worker = (time.clock_gettime_ns(each) - then for each, then in zip(self.clocks, self.before))
        return counts | {"caller": caller, "worker": worker}


def test_the_clock_covers_a_pool_that_was_there_first_and_one_that_replaces_it(kind, model):
    """A busy machine withholds cores, so this uses CPU time. benchmarks/profiler.py uses wall time."""
    feeds = {"x": np.ones((1024, 512), np.float32)}
    model.run(feeds)
    collector = Witness(kind(["minor-faults", CLOCKS[kind]]))
    for change in (lambda: None, tensmith.threads.reset, tensmith.threads.shutdown):
        change()
        profiles = (model.profile(feeds, [collector], runs=5, warmup=0).metrics for _ in range(60))
        shared = (each for each in profiles if each["worker"] > 0.5 * each["caller"])  # both had a core
        # Time that a hypervisor steals counts in the event but not in the clocks, so find a calm run.
        assert any(
            each[CLOCKS[kind]] == pytest.approx(each["caller"] + each["worker"], rel=0.15) for each in shared
        )


@pytest.mark.parametrize("order", [1, -1])
def test_each_event_of_a_set_gets_its_own_count(kind, order):
    faults = "page-faults" if kind is PerfCollector else "perf::PAGE-FAULTS"
    collector = kind([faults, CLOCKS[kind]][::order])
    collector.setup([Device("cpu", (threading.get_native_id(),))])
    with mmap.mmap(-1, 200 * os.sysconf("SC_PAGE_SIZE")) as pages:
        collector.start()
        for start in range(0, len(pages), len(pages) // 200):
            pages[start] = 1
        counts = collector.stop()
    collector.close()
    assert 200 <= counts[faults] < 260 and counts[CLOCKS[kind]] > 10_000


def test_a_profile_leaves_no_counter_open(kind, model, feeds):
    collectors = [kind(), kind(["minor-faults"])]
    model.profile(feeds, runs=1, warmup=0)
    before = os.listdir("/proc/self/fd"), tensmith.live_resources()
    assert len(model.profile(feeds, collectors, runs=1, warmup=0).metrics) == 3
    assert (os.listdir("/proc/self/fd"), tensmith.live_resources()) == before


def test_an_unknown_event_is_named_with_those_that_work(kind):
    with pytest.raises(InputError, match=f"unknown .* 'bogus'.*work here: .*{CLOCKS[kind]}"):
        kind([CLOCKS[kind], "bogus"])
    for events in (CLOCKS[kind], [], [3], ["task-clock\0"], None):
        with pytest.raises(InputError, match="list of names"):
            kind(events)


def test_a_hardware_event_counts_or_is_refused_but_is_never_zero(kind, model, feeds):
    event = "instructions" if kind is PerfCollector else "PAPI_TOT_INS"
    if event in kind.available_events():
        assert model.profile(feeds, [kind([event])], runs=1).metrics[event] > 100_000
    else:
        with pytest.raises(UnsupportedError, match=f"'{event}'.*does not offer.*work here: .*{CLOCKS[kind]}"):
            kind([event])


@pytest.mark.parametrize("privileged", [True, False])
def test_an_event_inside_the_kernel_counts_or_is_refused_but_is_never_zero(kind, privileged):
    code = f"""
        import os, time, tensmith, tensmith.profiling as profiling
        profiling.{kind.__name__}()
        if {not privileged} and os.geteuid() == 0:
            os.setuid(65534)
        try:
            collector = profiling.{kind.__name__}([{SWITCHES[kind]!r}])
        except tensmith.UnsupportedError as error:
            print(error)
        else:
            collector.setup([profiling.Device("cpu", (os.getpid(),))])
            collector.start()
            time.sleep(0.01)
            print(*collector.stop().values())
    """
    answer = run_python(code)
    if answer.isdecimal():
        assert int(answer) >= 1
    else:
        assert int(Path("/proc/sys/kernel/perf_event_paranoid").read_text()) > 1
        assert "permission was denied" in answer and "sysctl" in answer and SWITCHES[kind] in answer


@pytest.mark.parametrize(("code", "advice"), [(errno.EPERM, "CAP_PERFMON"), (errno.ENOSYS, "sandbox")])
def test_a_system_that_refuses_every_counter_is_explained(monkeypatch, code, advice):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(perf_events, "_open", refuse)
    with pytest.raises(UnsupportedError, match=f"'task-clock'.*{advice}.*work here: none"):
        PerfCollector(["task-clock"])


def test_a_missing_libpapi_says_what_to_install():
    code = """
        import ctypes.util, tensmith.profiling
        ctypes.util.find_library = lambda name: "libpapi-absent.so"
        try:
            tensmith.profiling.PapiCollector()
        except tensmith.UnsupportedError as error:
            print(error)
    """
    answer = run_python(code)
    assert "apt install libpapi-dev" in answer and "work here" in answer
