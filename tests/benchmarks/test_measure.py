import numpy as np
import pytest

from benchmarks import measure
from benchmarks.engines import relative_error
from benchmarks.measure import measure_case
from benchmarks.race import speed_up
from benchmarks.report import markdown
from benchmarks.suites import Case, Suite
from benchmarks.yardsticks import Yardstick
from tests.small_models import X, save, scaler


def test_the_speed_up_pairs_rounds_so_that_a_slow_spell_cancels():
    assert speed_up([1, 10, 1], [2, 20, 50]) == 2


def test_an_output_of_the_wrong_shape_or_with_nan_is_infinitely_wrong():
    assert relative_error(1.01 * X, X) == pytest.approx(0.01, rel=1e-3)
    assert relative_error(X[:1], X) == relative_error(X * np.nan, X) == np.inf


def test_a_rounded_race_is_judged_by_its_yardstick(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSMITH_BENCHMARK_DIR", str(tmp_path))
    save(scaler(), tmp_path / "scaler.onnx")
    monkeypatch.setattr(measure, "yardstick_for", lambda *_: Yardstick("dynamic int8", 0.2))
    monkeypatch.setattr(measure, "distances_from_float", lambda *_: {"tensmith": 0.11})
    case = Case("scaler", "scaler", None, lambda: {"x": X}, precision="int8")
    result = measure_case(case, ["tensmith"], threads=1, rounds=1)
    assert not result.is_right
    text = markdown({}, [(Suite("tiny", [case], 1.0), [result])])
    assert "| scaler | 1.1e-01 WRONG | 2.0e-01 | dynamic int8 | 0.55 | 0.50 |" in text


def test_a_race_gives_every_figure(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSMITH_BENCHMARK_DIR", str(tmp_path))
    file, case = save(scaler(), tmp_path / "scaler.onnx"), Case("scaler", "scaler", 1e-8, lambda: {"x": X})
    result = measure_case(case, ["tensmith", "onnxruntime"], threads=1, rounds=1)
    ours, theirs = result.engines
    assert result.is_right
    assert ours.error == theirs.error == 0
    assert theirs.speed_up == pytest.approx(theirs.median_ms / ours.median_ms)
    assert result.fma_peak_gflops > 0 and result.compilation.cold_seconds > 0 and ours.peak_megabytes > 0
    assert "| scaler | onnxruntime |" in markdown({}, [(Suite("tiny", [case], 1.0), [result])])
    assert list(tmp_path.iterdir()) == [file]
