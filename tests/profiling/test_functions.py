"""Profiles and benchmarks of an executor's functions."""

import numpy as np
import pytest

from tensmith import ClosedError, InputError, UnsupportedError, lang
from tensmith.profiling import Report
from tests.profiling.test_profiler import Recorder

x, n = lang.var("x", ("rows", 16), "float32"), lang.var("n", (), "int64")
X = np.ones((4, 16), np.float32)
MODULE = lang.Module(
    {
        "main": lang.function([x], lang.exp(x)),
        "power": lang.function([x, n], lang.for_loop(n, lambda _, y: y @ np.eye(16, dtype="float32"), x)),
        "grow": lang.function([x, n], lang.for_loop(n, lambda _, y: lang.concatenate([y, y]), x)),
    }
)


@pytest.fixture
def executor():
    with lang.create_executor("vm", MODULE) as executor:
        yield executor


def test_the_chosen_function_is_profiled_and_a_loop_is_counted(executor):
    report = executor.evaluate(MODULE["power"]).profile(X, 7, collectors=[Recorder()], runs=3, warmup=0)
    [product] = [call for call in report.calls if "matmul" in call.name]
    assert report.name == "power" and product.nodes
    assert (product.count, product.flops, product.metrics) == (7, 7 * 2 * 4 * 16 * 16, {"calls": 7})
    assert Report.from_json(report.json()).html() == report.html()
    assert [call.name for call in executor.evaluate().profile(X, runs=1, warmup=0).calls] == ["exp"]


def test_each_shape_that_a_loop_takes_is_a_call_of_its_own(executor):
    report = executor.evaluate(MODULE["grow"]).profile(X, 3, runs=1, warmup=0)
    results = [call.shapes[-1] for call in report.calls if "concat" in call.name]
    assert results == [(8, 16), (16, 16), (32, 16)]


def test_mistakes_are_explained(executor):
    main = executor.evaluate()
    assert main.benchmark(X, repeats=2, warmup=0).runs == 2
    with pytest.raises(InputError, match="takes 1 argument"):
        main.profile()
    main.close()
    with pytest.raises(ClosedError):
        main.profile(X)
    with lang.create_executor("debug", MODULE) as debug, pytest.raises(UnsupportedError, match='"vm"'):
        debug.evaluate().profile(X)
