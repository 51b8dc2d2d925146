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
