import pytest
import torch

import tensmith
from tensmith.dynamo import function
from tensmith.dynamo.fallback import FallbackWarning
from tensmith.frontend.aten.call import CONVERTERS
from tests.dynamo.eager import assert_matches, compiled


@torch.library.custom_op("tensmith_tests::halve", mutates_args=["x"])
def halve(x: torch.Tensor) -> None:
    x /= 2


def solve(x):
    inverse = torch.linalg.inv((x * 2).t() + torch.eye(len(x)))
    halve(inverse)
    return (inverse + x)[1:], x.sin()


def left_to_pytorch(*arguments, **options):
    with pytest.warns(FallbackWarning) as caught:
        assert_matches(*arguments, fallback=True, **options)
    [warning] = [each.message for each in caught if each.category is FallbackWarning]
    return warning


def test_one_warning_lists_what_pytorch_runs_between_regions():
    warning = left_to_pytorch(solve, (torch.randn(3, 3),), (torch.randn(5, 5),), dynamic=True)
    assert {"aten.linalg_inv_ex.default", "tensmith_tests.halve.default"} <= set(warning.operators)
    assert not any("add" in name or "sin" in name for name in warning.operators)


def test_without_fallback_the_true_cause_is_named():
    with pytest.raises(tensmith.UnsupportedError, match=r"linalg_inv_ex.*no converter"):
        compiled(torch.linalg.inv)(torch.eye(3))


def test_a_converter_may_refuse_late(monkeypatch):
    def refuse(call, x):
        raise tensmith.UnsupportedError("not this time")

    monkeypatch.setitem(CONVERTERS, "cos.default", refuse)
    warning = left_to_pytorch(lambda x: (x + 1).cos().cos() * 2, (torch.randn(3),))
    assert (warning.operators, "not this time" in str(warning)) == (("aten.cos.default",), True)


def test_a_fault_in_the_compiler_leaves_its_region_to_pytorch(monkeypatch):
    monkeypatch.setattr(function.Region, "__init__", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in str(left_to_pytorch(lambda x: x.t().relu() + 1, (torch.randn(2, 3),)))


def test_tensors_on_other_devices_stay_with_pytorch():
    x, elsewhere = torch.ones(3), torch.ones(3, device="meta")
    with pytest.warns(FallbackWarning, match="on meta"):
        here, there = compiled(lambda x, y: (x + 1, y + 1), fallback=True)(x, elsewhere)
    with pytest.warns(FallbackWarning, match="whole graph.*on meta"):
        alone = compiled(lambda y: y * 2, fallback=True)(elsewhere)
    assert (here.tolist(), there.is_meta, alone.is_meta) == ([2] * 3, True, True)
