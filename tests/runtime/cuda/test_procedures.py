"""Branches, loops, closures and host functions, with their tensors on a GPU."""

import io
import signal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensmith
from tensmith import InputError, lang
from tensmith.api.targets import open_executable, resolve_target
from tensmith.runtime.cuda import transfers
from tensmith.runtime.values import Closure
from tests import gpu_emulator
from tests.runtime.cuda.foreign import library_on
from tests.runtime.modules import library_artifact
from tests.runtime.test_procedures import X, grown
from tests.small_models import parse

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("gpu")]


@pytest.fixture
def call(gpu):
    with open_executable(io.BytesIO(library_artifact(resolve_target("cuda")))) as program:
        yield lambda name, *arguments: program.call(
            Closure(name) if isinstance(name, str) else name, arguments
        )


def test_recursion_loops_and_straight_functions_take_turns(call):
    for n in (3, 3, 3, 100_000, 0, 5):
        x = np.arange(n, dtype=np.float32)
        assert_array_equal(call("square", x), x * x, strict=True)
        assert_array_equal(call("double_down", 3, x), 8 * x, strict=True)
        assert_array_equal(call("main", 4, x), grown(4, x))
    assert call("triangle", 100) == 5050 and call("count_up", 3).tolist() == [0, 1, 2]


def test_closures_come_out_and_go_back_in(call):
    assert call(call("scaler", X), [2, 2, 3]).tolist() == [2, 4, 9]
    assert call("twice", call("chain", 20, Closure("successor")), 0) == 42


def test_each_result_on_the_gpu_has_memory_of_its_own(call):
    with library_on(0) as other:
        (y, k), first, second, one = call("swap", (call("square", other.tensor(X)), (-X, 5)))
        assert_array_equal([y, first, second], [-X, X * X, X * X])
        assert (k, one) == (5, 1)
        assert_array_equal(other.read(call("main", 5, other.tensor(X))), grown(5, X))
        assert_array_equal(other.read(call("main", 0, other.tensor(X))), X)


def test_only_a_branch_makes_the_host_wait(call):
    call("double_down", 1, X)
    waits = []
    for times in (1, 11):
        before = gpu_emulator.counters()["waits"]
        call("double_down", times, X)
        waits.append(gpu_emulator.counters()["waits"] - before)
    assert waits[1] - waits[0] == 10


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("count_up", [-2], "a size must not be negative, but is -2"),
        ("count_up", [2**50], "out of memory: 9,007,199,254,740,992 bytes were asked for, and Tensmith held"),
        ("count_up", [2**63 - 1], "overflows 64 bits"),
        ("look_up", [X, 3], "index 4"),
    ],
)
def test_mistakes_are_named_and_the_program_lives_on(call, name, arguments, message):
    with pytest.raises(InputError, match=message):
        call(name, *arguments)
    assert call("look_up", X, 1) == 3


def test_an_interrupt_stops_an_endless_loop(call):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            call("spin", 1)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert call("triangle", 4) == 10


def test_a_debug_sees_copies_and_strings_are_served_by_the_host():
    seen, x = [], lang.var("x", (3,))
    program = lang.function([x], lang.debug(x * 2, lambda state: seen.append(state.value.numpy())) + 1)
    with tensmith.compile(program, target="cuda") as model:
        assert_array_equal([*model.run({"x": X}), *seen], [2 * X + 1, 2 * X])
    graph = parse("g (string[n] x) => (string[n, m] y, int64[n] k) { y, k = StringSplit(x) }")
    with tensmith.compile(graph, target="cuda") as model:
        y, k = model.run({"x": np.array(["a b", "c"], object)})
    assert (y.tolist(), k.tolist()) == ([["a", "b"], ["c", ""]], [2, 1])


def test_an_array_too_large_to_pin_is_waited_for(call, monkeypatch):
    """The driver may still be reading it when the copy returns."""
    waits = []
    for most in (X.nbytes, X.nbytes, X.nbytes - 1):
        monkeypatch.setattr(transfers, "_MOST_PINNED_BYTES", most)
        before = gpu_emulator.counters()["waits"]
        assert call("look_up", X, 1) == 3
        waits.append(gpu_emulator.counters()["waits"] - before)
    assert waits[2] == waits[1] + 1
