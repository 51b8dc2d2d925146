"""Executors on a GPU."""

import numpy as np
import pytest

import tensmith
from tensmith import lang
from tensmith.runtime.cuda.gpu import ordinal_of
from tensmith.runtime.cuda.uploading import to_gpu

X = np.arange(3, dtype=np.float32)


def test_the_interpreter_and_a_cpu_refuse_a_gpu():
    with pytest.raises(tensmith.UnsupportedError, match="for cuda:sm_80, use 'vm'"):
        lang.create_executor("debug", target="cuda:sm_80")
    with pytest.raises(tensmith.InputError, match="a CPU; for a GPU"):
        lang.create_executor("vm", device="cuda:0")


@pytest.mark.cuda
def test_results_stay_on_the_gpu_if_an_argument_is_there(gpu):
    x, count = lang.var("x", ("n",)), lang.var("count", (), "int64")
    pair = lang.var("pair", type=lang.tuple_(x, x).type)
    with lang.create_executor("vm", target="cuda", device=gpu) as executor:
        doubled = executor.evaluate(lang.function([x, count], lang.for_loop(count, lambda _, y: y + y, x)))
        added = executor.evaluate(lang.function([pair], pair[0] + pair[1]))
        here, there = doubled(X, 3), doubled(to_gpu(X, ordinal_of(gpu)), 2)
        both = added((here, there))
        assert doubled.profile(there, 2, runs=1, warmup=0).machine.device == gpu
    assert [(each.device, each.numpy().tolist()) for each in (here, there, both)] == [
        ("cpu", [0, 8, 16]),
        (gpu, [0, 4, 8]),
        (gpu, [0, 12, 24]),
    ]
    with lang.create_executor("vm") as executor:
        assert executor.evaluate(x + 1, {x: both}).numpy().tolist() == [1, 13, 25]


@pytest.mark.cuda
def test_closures_and_callbacks(gpu):
    x, y, seen = lang.var("x", (3,)), lang.var("y", (3,)), []
    shown = lang.debug(x * 2, lambda state: seen.append(np.asarray(state.value).tolist()))
    with lang.create_executor("vm", target="cuda") as executor:
        make = executor.evaluate(
            lang.function([x], lang.let(s := lang.var("s", (3,)), shown, lang.function([y], s + y)))
        )
        for argument in (X, to_gpu(X, 0)):
            assert make(argument)(X).numpy().tolist() == [0, 3, 6]
    assert seen == [[0, 2, 4]] * 2
