"""`Model.run(out=)` writes the caller's arrays, or refuses them before it writes any."""

import gc
import tracemalloc

import numpy as np
import onnx
import pytest

import tensmith
from tensmith.runtime.manifest import CallEntry, RegionEntry

HEADER = '<ir_version: 10, opset_import: ["": 20]> net (float[n] x) => (float[n] y, float[m] z)'
BODIES = {
    "straight": "{ y = Neg(x)  z = Concat<axis = 0>(x, x) }",
    "procedure": """{
        y = Neg(x)  total = ReduceSum<keepdims = 0>(x)  taken = Cast<to = 9>(total)
        z = If<then_branch = a () => (float[m] u) { u = Concat<axis = 0>(x, x) },
               else_branch = b () => (float[m] v) { v = Abs(x) }>(taken)
    }""",
}


def compiled(kind, **options):
    return tensmith.compile(onnx.parser.parse_model(HEADER + BODIES[kind]), **options)


@pytest.fixture(scope="module", params=BODIES)
def model(request):
    with compiled(request.param) as model:
        yield model


def zeros(size):
    return np.zeros(size, "float32")


def test_the_arrays_are_written_and_given_back(model):
    for size in (3, 3, 17, 0):
        memory = np.arange(4 * size + 1, dtype="float32") + 1
        x, y, z = memory[:size], memory[size : 2 * size], memory[2 * size : -1]
        results = model.run({"x": x}, out={"z": z, "y": y})
        assert results[0] is y and results[1] is z
        assert memory.tolist() == [*x, *-x, *x, *x, 4 * size + 1]


def test_other_outputs_and_later_runs_get_new_arrays(model):
    z = zeros(2)
    [y] = model.run({"x": [1.0]}, ["y"], out={"z": z})
    assert model.run({"x": [5.0]})[1].tolist() == [5, 5]
    assert (y.tolist(), z.tolist()) == ([-1], [1, 1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x, y: zeros(5), r"out\['z'\] has shape \(5,\), but the output has shape \(2,\)"),
        (lambda x, y: np.zeros(2), "is float64, but the output is float32"),
        (lambda x, y: np.zeros(2, ">f4"), "but the output is float32"),
        (lambda x, y: [0.0, 0.0], "must be a NumPy array, not a list"),
        (lambda x, y: np.frombuffer(bytes(8), "float32"), "is read-only"),
        (lambda x, y: zeros(4)[::2], "must be dense"),
        (lambda x, y: zeros(3).view("uint8")[1:9].view("float32"), "aligned"),
        (lambda x, y: x.base[:2], r"out\['z'\] overlaps input 'x'"),
        (lambda x, y: x.base[1:], r"out\['z'\] overlaps input 'x'"),
        (lambda x, y: y.base, r"out\['.'\] overlaps out\['.'\]"),
    ],
)
def test_an_unfit_array_is_refused_before_any_is_written(model, make, message):
    x, y = np.ones(3, "float32")[1:2], zeros(2)[1:]
    with pytest.raises(tensmith.InputError, match=message):
        model.run({"x": x}, out={"y": y, "z": make(x, y)})
    assert (x.base.tolist(), y.base.tolist()) == ([1, 1, 1], [0, 0])


def test_an_input_overlaps_in_any_form(model):
    memory = np.ones(4, "float32")
    for x in (memory[::2], memoryview(memory[1:3]), tensmith.Tensor(memory[:2])):
        with pytest.raises(tensmith.InputError, match="overlaps input 'x'"):
            model.run({"x": x}, out={"y": memory[:2]})


def test_out_must_name_outputs(model):
    with pytest.raises(tensmith.InputError, match="unknown output 'w'"):
        model.run({"x": zeros(1)}, out={"w": zeros(1)})
    with pytest.raises(tensmith.InputError, match="out must map"):
        model.run({"x": zeros(1)}, out=[zeros(1)])


def test_nothing_is_allocated_for_the_outputs():
    x, y, z = zeros(100_000), zeros(100_000), zeros(200_000)
    with compiled("straight") as model:
        tracemalloc.start()
        model.run({"x": x}, out={"y": y, "z": z})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < y.nbytes / 4


@pytest.mark.parametrize("kind", BODIES)
def test_a_closed_model_keeps_no_manifest(kind):
    model = compiled(kind)
    model.run({"x": zeros(2)})
    model.close()
    seen, waiting = set(), [model]
    while waiting:
        each = waiting.pop()
        assert not isinstance(each, CallEntry | RegionEntry)
        if id(each) not in seen and not isinstance(each, type) and not hasattr(each, "__globals__"):
            seen.add(id(each))
            waiting += [] if isinstance(each, type(gc)) else gc.get_referents(each)
    assert "closed" in repr(model) and model.inputs[0].name == "x"
    for out in (None, {"y": zeros(2)}):
        with pytest.raises(tensmith.ClosedError):
            model.run({"x": zeros(2)}, out=out)
