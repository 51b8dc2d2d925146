"""Every way to compile passes its precision on."""

import numpy as np
import pytest
from click.testing import CliRunner

import tensmith
from tensmith import onnx_backend
from tensmith.api.options import checked_options
from tensmith.backends.cpu.isa import isa_of
from tests.releases.interface import command_line
from tests.small_models import parse, save

X, W = np.random.default_rng(0).standard_normal((2, 256, 256), np.float32)
LAYER = parse("g (float[256, 256] x) => (float[256, 256] y) { y = MatMul(x, w) }", w=W)


def result(precision):
    with tensmith.compile(LAYER, precision=precision) as model:
        return model.run({"x": X})[0]


@pytest.mark.parametrize("precision", ["exact", "fast", "int8"])
def test_each_precision_has_its_own_entry_in_the_cache_and_its_own_error(precision):
    isa = isa_of(checked_options(None, "host", precision).target)
    form = isa.rounding_dot.right.name if isa.rounding_dot else "bfloat16" * isa.rounds_to_bfloat16
    low, high = {"": (0, 1e-6), "int16": (1e-5, 3e-4), "bfloat16": (1e-3, 3e-3), "int8": (3e-3, 2e-2)}[form]
    result("exact")
    expected = X.astype(np.float64) @ W
    assert low < np.linalg.norm(result(precision) - expected) / np.linalg.norm(expected) < high


def test_the_command_line_and_an_artifact_keep_it(tmp_path):
    source, artifact = save(LAYER, tmp_path / "layer.onnx"), tmp_path / "layer.tsm"
    arguments = ["compile", str(source), "--precision", "int8", "--output", str(artifact)]
    assert CliRunner().invoke(command_line(), arguments).exit_code == 0
    with tensmith.load(artifact) as model:
        np.testing.assert_array_equal(model.run({"x": X})[0], result("int8"))


def test_the_onnx_backend_keeps_it():
    np.testing.assert_array_equal(onnx_backend.run_model(LAYER, [X], precision="int8")[0], result("int8"))
