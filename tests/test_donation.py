"""Updates in place. Each test runs as a straight function, and as a procedure of several regions."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tensmith
from tensmith import lang
from tensmith.runtime.cpu import vm

SHAPE = (2, 3, 7, 20)


def step(cut):
    """Two layers of caches, each of which takes new rows and is then read."""
    caches = [lang.var(name, (2, 3, "capacity", 20)) for name in "ab"]
    x, past = lang.var("x", (1, 3, "tokens", 20)), lang.var("past", ("past", 0))
    y, start, results = x, past.shape[0], []
    for cache in caches:
        results.append(lang.overwrite(cache, lang.concatenate([y + 1, y * 2]), start, axis=2))
        y = y + lang.sum(results[-1][:1, :, : start + x.shape[2]], axis=2, keepdims=True)
        y = lang.if_(lang.sum(y) < 1e30, y, -y) if cut else y
    return lang.function([*caches, x, past], (results[0], y, results[1]))


def expected(a, b, x, past):
    results, end = [a.copy(), b.copy()], len(past) + x.shape[2]
    for cache in results:
        cache[:, :, len(past) : end] = np.concatenate([x + 1, x * 2])
        x = x + cache[:1, :, :end].sum(axis=2, keepdims=True)
    return results[0], x, results[1]


def numbers(shape, seed=0):
    return np.random.default_rng(seed).integers(-9, 9, shape).astype("float32")


def feeds_for(past=2, tokens=3, **caches):
    new = {"x": numbers((1, 3, tokens, 20), past), "past": np.empty((past, 0), "float32")}
    return {"a": numbers(SHAPE, 1), "b": numbers(SHAPE, 2), **new, **caches}


def checked_run(model, feeds):
    wanted, outputs = expected(**feeds), model.run(feeds)
    for found, right in zip(outputs, wanted, strict=True):
        assert_array_equal(found, right)
    return outputs


@pytest.fixture(scope="module", params=[False, True], ids=["straight", "procedure"])
def cut(request):
    return request.param


@pytest.fixture(scope="module")
def model(cut):
    with tensmith.compile(step(cut), donate=["a", "b"]) as model:
        yield model


def test_donated_arrays_come_back_updated(model):
    a, b = numbers(SHAPE, 1), numbers(SHAPE, 2)
    for past, tokens in (0, 3), (3, 1), (4, 0), (4, 1), (5, 2):
        outputs = checked_run(model, feeds_for(past, tokens, a=a, b=b))
        assert outputs[0] is a and outputs[2] is b


def test_only_donated_arrays_are_written(cut):
    feeds = feeds_for()
    with tensmith.compile(step(cut), donate=["b"]) as model:
        assert checked_run(model, feeds)[2] is feeds["b"]
    assert_array_equal(feeds["a"], numbers(SHAPE, 1))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize("change", [read_only, np.asfortranarray, lambda a: a.astype("float64")])
def test_an_array_that_cannot_be_updated_is_left_alone(model, change):
    checked_run(model, feeds_for())
    feeds = feeds_for(a=change(numbers(SHAPE, 1)))
    assert checked_run(model, feeds)[2] is feeds["b"]
    assert_array_equal(feeds["a"], numbers(SHAPE, 1))


@pytest.mark.parametrize(("other", "offset"), [("b", 0), ("b", 839), ("x", 0), ("x", 40)])
def test_arrays_that_share_memory_are_left_alone(model, other, offset):
    memory, feeds = numbers(2000), feeds_for()
    for name, start in ("a", 0), (other, offset):
        feeds[name] = memory[start:][: feeds[name].size].reshape(feeds[name].shape)
    checked_run(model, feeds)
    assert_array_equal(memory, numbers(2000))


def test_neighbours_in_one_array_are_updated(model):
    a, b = numbers((2, *SHAPE))
    outputs = checked_run(model, feeds_for(a=a, b=b))
    assert outputs[0] is a and outputs[2] is b


def test_an_overrun_is_an_error_that_writes_nothing(model):
    feeds = feeds_for(past=5, tokens=3)
    with pytest.raises(tensmith.InputError, match="writing from 5 overruns an axis of size 7"):
        model.run(feeds)
    assert_array_equal(feeds["a"], numbers(SHAPE, 1))
    feeds["past"] = feeds["past"][:4]
    assert checked_run(model, feeds)[0] is feeds["a"]


def test_the_work_does_not_depend_on_the_capacity(model):
    def traffic(feeds):
        return [(call.name, call.bytes) for call in model.profile(feeds, runs=1, warmup=0).calls]

    large = {name: np.zeros((2, 3, 500, 20), "float32") for name in "ab"}
    assert traffic(feeds_for(**large)) == traffic(feeds_for())
    assert "copy" in dict(traffic(feeds_for(a=read_only(numbers(SHAPE)))))


def test_a_saved_model_keeps_its_donations(model, tmp_path):
    model.save(tmp_path / "step.tsm")
    feeds = feeds_for()
    with tensmith.load(tmp_path / "step.tsm") as loaded:
        assert checked_run(loaded, feeds)[0] is feeds["a"]


@pytest.mark.parametrize(
    ("donate", "message"),
    [(["c"], "donate names 'c'"), ("a", "a list of input names"), ([0], "a list of input names")],
)
def test_wrong_names_are_refused(cut, donate, message):
    with pytest.raises(tensmith.InputError, match=message):
        tensmith.compile(step(cut), donate=donate)


def test_a_growing_size_seldom_needs_a_new_arena(cut, monkeypatch):
    x = lang.var("x", ("n",))
    y = lang.cumsum(lang.softmax(lang.cumsum(x)))  # which takes both temporaries and scratch
    mapped, mapping = [], vm.Mapping
    monkeypatch.setattr(vm, "Mapping", lambda *given: mapped.append(given) or mapping(*given))
    with tensmith.compile(lang.function([x], lang.if_(x[0] < 1, y, x) if cut else y)) as model:
        for size in range(1000, 2000):
            [sums] = model.run({"x": np.zeros(size, "float32")})
            assert abs(sums[-1] - 1) < 1e-3
    assert 1 <= len(mapped) <= 5
