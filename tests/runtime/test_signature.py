from collections.abc import Iterator

import numpy as np
import pytest

from tensmith.base.dtypes import float32
from tensmith.base.errors import InputError
from tensmith.compiler.vm.program import Buffer, Program
from tensmith.runtime.executable import Executable
from tensmith.runtime.signature import TensorInfo
from tests.runtime.programs import ADD, N, call, identity_program, load, load_lookup


@pytest.fixture
def model() -> Iterator[Executable]:
    with load_lookup() as model:
        yield model


def test_inputs_and_outputs_are_described(model):
    assert model.inputs == (
        TensorInfo("ids", np.dtype("int64"), ("n",)),
        TensorInfo("x", np.dtype("f4"), ("n",)),
    )
    assert [info.name for info in model.outputs] == ["looked_up", "total"]


def test_outputs_are_picked_by_name(model):
    picked = model.run({"ids": [2], "x": [1.0]}, ["total", "looked_up"])
    assert [array.tolist() for array in picked] == [[3.5], [0.75]]


@pytest.mark.parametrize(
    ("feeds", "outputs", "message"),
    [
        ({"ids": [1]}, None, r"missing input 'x'; the model takes 'ids' int64 \(n,\), 'x' float32 \(n,\)"),
        ({"ids": [1], "x": [1], "z": [1]}, None, "^unknown input 'z'"),
        ({"id": [1]}, None, "missing inputs 'ids', 'x' and unknown input 'id'"),
        ([[1], [1]], None, "feeds must map input names to arrays, but is a list"),
        ({"ids": [[1]], "x": [1]}, None, r"input 'ids' has shape \(1, 1\), but needs rank 1, not 2"),
        ({"ids": [1, 2], "x": [1]}, None, r"input 'x' has shape \(1,\), but 'ids' set n = 2"),
        ({"ids": [1], "x": [1]}, ["sum"], "unknown output 'sum'; the outputs are 'looked_up', 'total'"),
        ({"ids": [1], "x": [1]}, "total", "outputs must be a list of names"),
    ],
)
def test_a_wrong_call_says_what_is_wrong(model, feeds, outputs, message):
    with pytest.raises(InputError, match=message):
        model.run(feeds, outputs)


def test_a_fixed_size_must_match():
    message = r"shape \(2, 4\), but needs size 3 on axis 1: \(n, 3\)"
    with load(identity_program(float32, (N, 3))) as model, pytest.raises(InputError, match=message):
        model.run({"x": np.ones((2, 4))})


def test_an_input_with_a_default_is_hidden_but_may_be_fed():
    x, y = Buffer("input", "x", float32, (2,)), Buffer("output", "y", float32, (2,))
    bias = Buffer("input", "bias", float32, (2,), lambda: np.float32([10, 20]))
    with load(Program((bias, x), (y,), (call(ADD, x, bias, y),), ())) as model:
        assert [info.name for info in model.inputs] == ["x"]
        assert model.run({"x": [1, 2], "bias": [3, 4]})[0].tolist() == [4, 6]
        assert model.run({"x": [1, 2]})[0].tolist() == [11, 22]
        with pytest.raises(InputError, match="input 'bias' has shape"):
            model.run({"x": [1, 2], "bias": [3]})
