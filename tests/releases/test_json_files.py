"""Plans, selectors and profile reports that a release wrote still open, with nothing lost."""

import json

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

from tensmith.collectives import Algorithm, AlgorithmCollectionBuilder, Request, TunedSelector, dsl
from tensmith.distributed import ThreadSession
from tensmith.profiling import Report
from tests.releases.interface import command_line
from tests.releases.samples import kept


@pytest.fixture
def builder():
    yield AlgorithmCollectionBuilder()
    AlgorithmCollectionBuilder.reset()


def assert_holds(rewritten, stored):
    """A later release may add fields, and give the file a later version."""
    if isinstance(stored, dict):
        for key in stored.keys() - {"format", "version"}:
            assert_holds(rewritten[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(rewritten, stored, strict=True):
            assert_holds(*pair)
    else:
        assert rewritten == stored


@pytest.mark.parametrize("path", kept("plans/*.json"))
def test_a_plan_keeps_every_step_and_is_proved_right(path):
    proved = Algorithm.from_plan(dsl.Plan.load(path)).verify(3)
    assert_holds(json.loads(proved.to_json()), json.loads(path.read_text()))


@pytest.mark.parametrize("path", kept("plans/allreduce-ring.json"))
def test_a_plan_runs(path, builder):
    stored = Algorithm.from_plan(dsl.Plan.load(path))
    builder.add_algorithm_builder(stored)
    builder.set_algorithm_selector(lambda _, request: stored if request.collective == "allreduce" else None)
    x = np.arange(3000, dtype=np.float32).reshape(3, 1000)
    with ThreadSession(3) as session:
        values = session.scatter(x)
        session.allreduce(values, values)
        assert session.last_algorithm == "ring"
        assert_array_equal(session.gather(values), [x.sum(axis=0)] * 3)


@pytest.mark.parametrize("path", kept("selector.json"))
def test_a_selector_chooses_what_was_measured(path, builder):
    builder.set_algorithm_selector(TunedSelector.load(path))
    builder.set_fallback_algorithm_selector(lambda *_: pytest.fail("the stored selector declined"))
    collection = builder.build()
    for each in json.loads(path.read_text())["crossovers"]:
        request = Request(each["collective"], each["bytes"], "float32", each["workers"])
        assert collection.select(request).name == each["algorithm"]


@pytest.mark.parametrize("path", kept("report.json"))
def test_a_report_keeps_every_figure_and_can_be_shown(path):
    report = Report.from_json(path.read_text())
    assert_holds(json.loads(report.json()), json.loads(path.read_text()))
    assert report.compare(report).speed_up == 1 and report.metrics["task-clock"] > 0
    printed = CliRunner().invoke(command_line(), ["profile", str(path)], catch_exceptions=False).stdout
    for text in (printed, report.csv(), report.trace(), report.html()):
        assert "attention" in text
