"""ONNX's own node tests: each one passes, by the comparison that it states, or is refused.

Every case is imported and folded. A fixed sample is also compiled, with its inputs as they are and as
constants. TENSMITH_CONFORMANCE=all compiles every case.
"""

import os
import re
import warnings
import zlib

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

from tensmith.base.errors import UnsupportedError
from tests.frontend.onnx.models import assert_same, compiled, folded, imported, with_constants

LEAST_IMPORTED = 2173
REFUSED = re.compile(r"test_(adagrad|adam|image_decoder|momentum|nesterov)(_.*)?")
ONE_IN = 1 if os.environ.get("TENSMITH_CONFORMANCE") == "all" else 18

# The outputs are one draw of NumPy's generator.
RANDOM = re.compile(r"test_bernoulli.*|test_training_dropout(_default)?(_mask)?")
# Ten of the stored values are a float32 transform's rounding error, 1.9e-7, where the answer is 0, and the
# tolerance is 1e-7. These cases are held, at that tolerance, to NumPy's transform in float64.
STORED_WITH_NOISE = ("test_dft_inverse", "test_dft_inverse_opset19")


def _collect():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the generators overflow and divide by zero on purpose
        cases = collect_testcases()
    return {case.name: case for case in cases if not RANDOM.fullmatch(case.name)}


def _takes_only_tensors(case):
    return all(x.type.HasField("tensor_type") for x in (*case.model.graph.input, *case.model.graph.output))


ALL_CASES = _collect()
CASES = {name: case for name, case in ALL_CASES.items() if _takes_only_tensors(case)}
SAMPLE = [name for name in sorted(CASES) if zlib.crc32(name.encode()) % ONE_IN == 0]


def _array(value):
    if value is None or isinstance(value, list):
        return value and [*map(_array, value)]
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def passes(name, run):
    """False if the case is refused. A wrong answer or any other error fails the test."""
    case = ALL_CASES[name]
    for inputs, outputs in case.data_sets:
        feeds = {value.name: _array(x) for value, x in zip(case.model.graph.input, inputs)}
        if name in STORED_WITH_NOISE:
            exact = np.fft.ifft(feeds["x"].astype(np.float64) @ [1, 1j], axis=1)
            outputs = [np.stack([exact.real, exact.imag], -1).astype(np.float32)]
        try:
            actual = run(case.model, feeds)
        except UnsupportedError:
            return False
        for got, wanted in () if actual is None else zip(actual, map(_array, outputs), strict=True):
            if not isinstance(wanted, np.ndarray):
                assert type(got) is type(wanted)
                assert_same(got or [], wanted or [], case.rtol, case.atol)
                continue
            # The rule of ONNX's own runner, since bfloat16 cannot resolve the cases' usual tolerance.
            rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
            assert_same([got], [wanted], rtol, case.atol)
    return True


def test_every_case_is_imported_or_refused_and_folds_to_no_wrong_answer():
    count, wrong = 0, {}
    for name in CASES:
        try:
            count += passes(name, folded)
        except Exception as error:
            wrong[name] = error
    assert wrong == {}
    assert count >= LEAST_IMPORTED


def _imports(model):
    try:
        imported(model)
    except UnsupportedError:
        return False
    return True


@pytest.mark.skipif(ONE_IN > 1, reason="part of `make conformance`")
def test_only_training_operators_and_the_image_decoder_are_refused():
    refused = {name for name, case in ALL_CASES.items() if not _imports(case.model)}
    assert refused == set(filter(REFUSED.fullmatch, ALL_CASES))


@pytest.mark.parametrize("name", SAMPLE)
def test_compiled_code_passes_every_case_that_is_imported(name):
    assert passes(name, compiled) == _imports(CASES[name].model)


@pytest.mark.parametrize("name", SAMPLE)
def test_it_does_so_with_the_inputs_as_constants(name):
    assert passes(name, lambda model, feeds: compiled(with_constants(model, feeds), feeds)) == passes(
        name, folded
    )


@pytest.mark.parametrize("name", sorted(ALL_CASES.keys() - CASES.keys())[::ONE_IN])
def test_sequences_and_optionals_pass(name):
    assert passes(name, compiled) == _imports(ALL_CASES[name].model)
