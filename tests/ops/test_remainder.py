"""Integer division never traps."""

import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.models import parse


@pytest.mark.parametrize(("operator", "result"), [("Div", -(2**31)), ("Mod", 0), ("Mod <fmod = 1>", 0)])
def test_overflow_wraps_and_a_zero_divisor_is_an_error(operator, result):
    with tensmith.compile(parse(f"(int32[1] a, int32[1] b) => (y) {{ y = {operator} (a, b) }}")) as program:
        assert program.run({"a": np.int32([-(2**31)]), "b": np.int32([-1])})[0].tolist() == [result]
        with pytest.raises(tensmith.InputError, match="division by zero"):
            program.run({"a": np.int32([1]), "b": np.int32([0])})
