import time

import pytest

import tensmith
from tensmith import InputError
from tensmith.api.timing import measure
from tensmith.profiling import limits
from tests.small_models import X, scaler


@pytest.fixture
def takes(monkeypatch):
    """Stops the clock. `takes(times)` is a call that moves it on by each of those milliseconds in turn."""
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def takes(times):
        left = iter(times)
        return lambda: now.__setitem__(0, now[0] + next(left) / 1e3)

    return takes


def test_the_figures_leave_out_the_warm_up(takes):
    timing = measure(takes([900, 900, 5, 1, 3, 2, 4]), seconds=9, warmup=2, repeats=5)
    assert timing.times_ms == pytest.approx((5, 1, 3, 2, 4)) and timing.runs == timing.repeats == 5
    assert (timing.best_ms, timing.median_ms, timing.mean_ms, timing.worst_ms) == pytest.approx((1, 3, 3, 5))
    assert (timing.iqr_ms, timing.stdev_ms) == pytest.approx((2, 2.5**0.5))
    assert (timing.p90_ms, timing.p99_ms, timing.percentile(25)) == pytest.approx((4.6, 4.96, 2))
    with pytest.raises(InputError, match="percent"):
        timing.percentile(101)


def test_a_repeat_is_the_mean_of_the_runs_that_fill_its_time(takes):
    timing = measure(takes([2, 4, 6, 20]), seconds=0, warmup=0, repeats=2, min_repeat_ms=10)
    assert timing.times_ms == pytest.approx((4, 20)) and timing.runs == 4


def test_without_a_count_it_repeats_until_the_time_is_up(takes):
    assert measure(takes([30] * 99), seconds=1).repeats == 34


def test_a_flush_comes_before_every_run_and_is_not_timed(takes, monkeypatch):
    flushes = iter([50] * 3)
    monkeypatch.setattr(limits.Probe, "run", staticmethod(takes(flushes)))
    timing = measure(takes([1] * 4), seconds=0, warmup=1, repeats=3, flush_threads=1)
    assert timing.times_ms == pytest.approx((1, 1, 1)) and list(flushes) == []


def test_flushing_leaves_nothing_held():
    with tensmith.compile(scaler()) as model:
        assert model.benchmark({"x": X}, repeats=2, warmup=1, flush_cache=True).runs == 2
        assert tensmith.live_resources()["models"] == 1


@pytest.mark.parametrize(
    "options",
    [{"repeats": 0}, {"repeats": True}, {"warmup": -1}, {"min_repeat_ms": float("nan")}, {"seconds": "1"}],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        measure(lambda: None, **{"seconds": 0} | options)
