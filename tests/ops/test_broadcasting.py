"""Broadcasting of symbolic sizes follows NumPy at every value."""

import itertools

import numpy as np
import pytest

import tensmith
from tests.frontend.onnx.models import parse


@pytest.mark.parametrize("sizes", [("N", "M"), ("N", 3), (1, "M"), (0, "M")])
def test_symbolic_sizes_stretch_or_are_refused_as_numpy_does(sizes):
    model = parse("(int64[{}] a, int64[{}] b) => (y) {{ y = Sub(a, b) }}".format(*sizes))
    with tensmith.compile(model) as program:
        for n, m in itertools.product(*([size] if isinstance(size, int) else range(4) for size in sizes)):
            a, b = np.arange(n) * 10, np.arange(m) + 1
            if n == m or 1 in (n, m):
                np.testing.assert_array_equal(program.run({"a": a, "b": b})[0], a - b, strict=True)
            else:
                with pytest.raises(tensmith.InputError, match="'Sub_0'"):
                    program.run({"a": a, "b": b})
