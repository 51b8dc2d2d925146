import numpy as np
import pytest

import tensmith
from tensmith import lang


@pytest.mark.parametrize("kind", ["debug", "vm"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_overwrite_assigns_a_slice(kind, axis):
    shape = [5, 6, 7]
    x = np.arange(210, dtype="float32").reshape(shape)
    shape[axis] = 2
    update = -np.arange(np.prod(shape), dtype="float32").reshape(shape)
    start = lang.var("start", shape=(), dtype="int32")
    program = lang.function([start], lang.overwrite(x, update, start, axis))
    run = lang.create_executor(kind).evaluate(program)
    expected = x.copy()
    np.moveaxis(expected, axis, 0)[3:5] = np.moveaxis(update, axis, 0)
    np.testing.assert_array_equal(run(3), expected)
    for outside in (-1, x.shape[axis] - 1):
        with pytest.raises(tensmith.InputError, match=f"writing from {outside} overruns"):
            run(outside)


def test_a_start_that_is_known_to_overrun_is_refused():
    with pytest.raises(tensmith.ModelError, match="writing from 4 overruns an axis of size 5"):
        lang.overwrite(lang.var("x", (5,)), lang.var("y", (2,)), 4)


@pytest.mark.parametrize("donate", [[], ["x"]])
def test_a_loop_updates_its_state_in_place(donate):
    x = lang.var("x", ("n",))

    def step(i, sums):
        return lang.overwrite(sums, (sums[i] + sums[i + 1])[None], i + 1)

    feeds = {"x": np.arange(6, dtype="float32")}
    with tensmith.compile(lang.function([x], lang.for_loop(x.shape[0] - 1, step, x)), donate=donate) as model:
        [result] = model.run(feeds)
        copies = [
            call for call in model.profile({"x": np.ones(6, "float32")}, runs=1).calls if call.name == "copy"
        ]
    assert result.tolist() == [0, 1, 3, 6, 10, 15]
    assert (result is feeds["x"]) == bool(donate)
    assert feeds["x"][5] == (15 if donate else 5)
    assert len(copies) == (0 if donate else 1)


def test_a_value_that_is_shared_or_constant_is_not_updated():
    x, flag = lang.var("x", (3,)), lang.var("flag", (), "bool")
    constant = lang.const(np.ones(3, "float32"))
    chosen = lang.if_(flag, x, constant)
    new = lang.overwrite(chosen, [7.0], 1)
    with tensmith.compile(lang.function([x, flag], (new, new, x)), donate=["x"]) as model:
        for taken in (True, False, False):
            outputs = model.run({"x": np.zeros(3, "float32"), "flag": taken})
            rest = 0 if taken else 1
            assert [each.tolist() for each in outputs] == [[rest, 7, rest], [rest, 7, rest], [0, 0, 0]]
            assert not np.shares_memory(*outputs[:2])
