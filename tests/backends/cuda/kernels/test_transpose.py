import numpy as np
import pytest

from tensmith.ops.creation import scalar
from tensmith.ops.elementwise import add, mul
from tensmith.ops.movement import pad_axis, transpose
from tests.backends.cuda.kernels.compiled import Compiled
from tests.compiler.harness import normal, tensor

TO_LAST, TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def assert_coalesced(launch):
    """With no help from a cache."""
    for kind in "read", "written":
        used, sectors = (
            sum(getattr(site, f"{kind}_{unit}") for site in launch.sites) for unit in ("bytes", "sectors")
        )
        assert used >= 0.9 * 32 * sectors
    assert launch.shared_bytes > 0 and launch.bank_conflicts == 0


@pytest.mark.parametrize("channels", [2, 3, 4, 6, 16, 33, 64, 96])
@pytest.mark.parametrize("order", [TO_LAST, TO_FIRST], ids=["to last", "to first"])
def test_layouts_change_with_whole_sectors_and_no_bank_conflicts(order, channels):
    shape = (2, channels, 32, 33) if order is TO_LAST else (2, 32, 33, channels)
    x, case = tensor("x", *shape), [normal(*shape)]
    compiled = Compiled([x], transpose(x, order=order)).check(lambda a: a.transpose(order), case, tolerance=0)
    assert_coalesced(*compiled.launches(*case))


@pytest.mark.parametrize("how", ["shared", "direct"])
@pytest.mark.parametrize("dtype", ["float32", "bool", "float16", "int64"])
def test_any_size(dtype, how):
    x = tensor("x", "m", 2, "n", dtype=dtype)
    sizes = [(0, 4), (4, 0), (1, 1), (31, 33), (32, 32), (33, 1), (67, 97)]
    cases = [[(normal(m, 2, n) * 9).round().astype(dtype)] for m, n in sizes]
    results = Compiled([x], transpose(x, order=(2, 1, 0)), transpose=how).run(*cases)
    for (case,), actual in zip(cases, results):
        np.testing.assert_array_equal(actual, case.T, strict=True)


def test_operands_that_lie_each_way_are_both_coalesced():
    x, y, z = tensor("x", 96, 128), tensor("y", 128, 96), tensor("z", 96, 128)
    case = [normal(96, 128), normal(128, 96), normal(96, 128) ** 2]
    result = mul(add(transpose(x, order=(1, 0)), y), transpose(z, order=(1, 0)))
    compiled = Compiled([x, y, z], result).check(lambda a, b, c: (a.T + b) * c.T, case)
    assert_coalesced(*compiled.launches(*case))


def test_an_image_is_padded_as_its_layout_changes():
    x, case = tensor("x", 1, 3, 40, 40), [normal(1, 3, 40, 40)]
    compiled = Compiled([x], pad_axis(transpose(x, order=TO_LAST), scalar(0, x.dtype), 3, 0, 1))
    compiled.check(lambda a: np.pad(a.transpose(TO_LAST), [(0, 0)] * 3 + [(0, 1)]), case, tolerance=0)
    assert_coalesced(*compiled.launches(*case))
