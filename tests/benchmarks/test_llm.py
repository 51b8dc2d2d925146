import numpy as np
import pytest

from benchmarks.llm import report
from benchmarks.llm.accuracy import Accuracy, mean_divergence, ordinary_text
from benchmarks.llm.engines import Work, load_tensmith
from tests.llm import reciter


def test_the_divergence_is_the_mean_of_each_rows_from_the_first_argument():
    p, q = np.log([[0.5, 0.5], [0.3, 0.7]] * 50), np.log([[0.9, 0.1], [0.3, 0.7]] * 50) + 1000
    assert mean_divergence(p, q) == pytest.approx(0.5 * np.log(25 / 9) / 2)


def test_this_python_has_enough_text():
    assert len(ordinary_text().split()) > 2000


def test_no_run_reuses_the_last_ones_prompt(tmp_path_factory, monkeypatch):
    folder = reciter.shared(tmp_path_factory)
    run = load_tensmith(folder, Work([5] * 20, 3))
    assert run() == run() > 0
    monkeypatch.setattr(Work, "prompts", lambda work: iter([work.prompt] * 2))
    run = load_tensmith(folder, Work([5] * 20, 3))
    with pytest.raises(RuntimeError, match="less work"):
        run(), run()


@pytest.mark.parametrize(
    "ours, verdict", [((0.01, 104), "met"), ((0.012, 100), "missed"), ((0, 106), "missed")]
)
def test_accuracy_must_be_close_in_both_divergence_and_size(ours, verdict):
    assert report.accuracy({"int8": Accuracy(*ours), "Q8_0": Accuracy(0.01, 100)}).endswith(verdict)
