"""ONNX's own node tests: each one passes or is refused.

Every case is imported and folded. A fixed sample is also compiled; TENSMITH_CONFORMANCE=all compiles all.
"""

import os
import re
import warnings
import zlib

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from tensmith.base.errors import UnsupportedError
from tensmith.frontend.onnx.registry import OPERATORS
from tests.frontend.onnx.models import assert_same, compiled, folded, with_constants, with_defaults

LEAST_PASSING = 1277
ONE_IN = 1 if os.environ.get("TENSMITH_CONFORMANCE") == "all" else 12

# Correct rounding of each node misses these cases' outputs. The first kind spells out LogSoftmax's function
# body, yet expects the operator's higher precision. The second rounds to float16 inside Softmax, which moves
# two elements by one unit. Both are held, at their own tolerance, to ONNX's evaluator with an exact Softmax.
ROUNDED_OTHERWISE = re.compile(
    r"test_logsoftmax_small_log_probability_.*_expanded(_ver18)?|test_attention_4d_causal_fp16_expanded"
)


class Softmax(OpRun):
    def _run(self, x, axis):
        powers = np.exp(x.astype(np.float64) - x.max(axis, keepdims=True))
        return ((powers / powers.sum(axis, keepdims=True)).astype(x.dtype),)


def _collect():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the generators overflow and divide by zero on purpose
        cases = collect_testcases()
    return {
        case.name: case
        for case in cases
        if all(node.op_type in OPERATORS for node in case.model.graph.node)
        and all(value.type.HasField("tensor_type") for value in case.model.graph.input)
    }


CASES = _collect()
SAMPLE = [name for name in sorted(CASES) if zlib.crc32(name.encode()) % ONE_IN == 0]


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def passes(name, run):
    """False if the case is refused. A wrong answer or any other error fails the test."""
    case = CASES[name]
    for inputs, outputs in case.data_sets:
        feeds = {value.name: _array(x) for value, x in zip(case.model.graph.input, inputs)}
        if ROUNDED_OTHERWISE.fullmatch(name):
            outputs = ReferenceEvaluator(case.model, new_ops=[Softmax]).run(None, feeds)
        try:
            actual = run(case.model, feeds)
        except UnsupportedError:
            return False
        for got, wanted in zip(actual, map(_array, outputs), strict=True):
            # The rule of ONNX's own runner, since bfloat16 cannot resolve the cases' usual tolerance.
            rtol = max(case.rtol, 2**-6) if wanted.dtype.name == "bfloat16" else case.rtol
            assert_same([got], [wanted], rtol, case.atol)
    return True


def test_every_case_folds_to_the_right_answer_or_is_refused():
    passing, wrong = 0, {}
    for name in CASES:
        try:
            passing += passes(name, folded)
        except Exception as error:
            wrong[name] = error
    assert wrong == {}
    assert passing >= LEAST_PASSING


@pytest.mark.parametrize("prepare", [with_defaults, with_constants], ids=["inputs", "constants"])
@pytest.mark.parametrize("name", SAMPLE)
def test_compiled_code_passes_every_case_that_folding_passes(name, prepare):
    assert passes(name, lambda model, feeds: compiled(prepare(model, feeds), feeds)) == passes(name, folded)
