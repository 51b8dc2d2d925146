import os
import random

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


@pytest.mark.parametrize("seed", range(int(os.environ.get("TENSMITH_TEST_SEEDS", "6"))))
def test_random_updates_keep_every_value_that_is_still_needed(seed):
    rng = random.Random(seed)
    inputs = [lang.var(name, (6, 11), "int32") for name in "abc"]
    feeds = {
        x.name: np.random.default_rng([seed, ord(x.name)]).integers(-9, 9, (6, 11), "int32") for x in inputs
    }
    values = [(x, feeds[x.name].copy()) for x in inputs]
    for _ in range(12):
        (x, own), (y, other) = rng.choice(values[-4:]), rng.choice(values)
        kind = rng.choice(["update", "update", "update", "view", "sum", "branch"])
        if kind == "update":
            count = rng.randrange(7)
            source, start = rng.randint(0, 6 - count), rng.randint(0, 6 - count)
            new = own.copy()
            new[start : start + count] = other[source : source + count]
            values.append((lang.overwrite(x, y[source : source + count], start), new))
        elif kind == "branch":
            inner, new = lang.overwrite(x, y[:, :2], 3, axis=1), own.copy()
            new[:, 3:5] = other[:, :2]
            values.append((lang.if_(y[0, 0] > 0, inner, y), new if other[0, 0] > 0 else other))
        else:
            values.append((x[::-1], own[::-1]) if kind == "view" else (x + y, own + other))
    results, expected = zip(*rng.sample(values, 2), values[-1])
    donated = rng.sample("abc", 2)
    with tensmith.compile(lang.function(inputs, results), donate=donated) as model:
        outputs = model.run(feeds)
    np.testing.assert_array_equal(outputs, expected)
    assert not any(np.shares_memory(outputs[i], outputs[i - 1]) for i in range(3))
    for x, original in values[:3]:
        assert x.name in donated or np.array_equal(feeds[x.name], original)
