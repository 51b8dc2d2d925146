import numpy as np
import pytest

from benchmarks.engines import Job, relative_error, symbolic_sizes
from benchmarks.measure import measure_model
from benchmarks.race import speed_up
from benchmarks.report import markdown
from tests.small_models import X, save, scaler


def test_the_speed_up_pairs_rounds_so_that_a_slow_spell_cancels():
    assert speed_up([1, 10, 1], [2, 20, 50]) == 2


def test_an_output_of_the_wrong_shape_or_with_nan_is_infinitely_wrong():
    assert relative_error(1.01 * X, X) == pytest.approx(0.01, rel=1e-3)
    assert relative_error(X[:1], X) == relative_error(X * np.nan, X) == np.inf


def test_a_race_gives_every_figure(tmp_path):
    file, feeds = save(scaler(), tmp_path / "model.onnx"), {"x": X}
    job = Job(file, feeds, threads=1, sizes=symbolic_sizes(file, feeds))
    result = measure_model("scaler", job, 1e-8, ["tensmith", "onnxruntime"], rounds=1)
    ours, theirs = result.engines
    assert job.sizes == {"n": 2}
    assert ours.error == theirs.error == 0
    assert theirs.speed_up == pytest.approx(theirs.median_ms / ours.median_ms)
    assert result.fma_peak_gflops > 0 and result.compilation.cold_seconds > 0 and ours.peak_megabytes > 0
    assert "| scaler | onnxruntime |" in markdown({}, [result])
    assert list(tmp_path.iterdir()) == [file]
