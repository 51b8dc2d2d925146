"""An index that comes from data is checked before it is used."""

import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.models import parse


@pytest.mark.parametrize("operator", ["Gather", "GatherElements", "GatherND"])
def test_an_index_out_of_range_is_an_error_and_the_model_lives_on(operator):
    model = parse(f"(float[N,1] x, int64[2,1] i) => (y) {{ [pick] y = {operator}(x, i) }}")
    x = np.float32([[10], [20], [30]])
    with tensmith.compile(model) as program:
        for index in (3, -4, 2**63 - 1, -(2**63)):
            with pytest.raises(tensmith.InputError, match=f"'pick'.*index {index} is out of range.* size 3"):
                program.run({"x": x, "i": [[0], [index]]})
        with pytest.raises(tensmith.InputError, match="'pick'"):
            program.run({"x": x[:0], "i": [[0], [0]]})
        assert program.run({"x": x, "i": [[2], [-3]]})[0].ravel().tolist() == [30, 10]
