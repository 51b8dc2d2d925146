import pytest

import tensmith
from tensmith import Target, UnsupportedError
from tensmith.api.targets import resolve_target
from tensmith.backends import named_targets
from tensmith.base.host import host_target
from tensmith.base.target import LEVELS
from tests.small_models import scaler


def test_targets_resolve_by_name_and_a_wrong_name_lists_the_choices():
    assert resolve_target("host") == host_target()
    assert resolve_target("aarch64:cortex-a76") is named_targets()["aarch64:cortex-a76"]
    assert resolve_target(LEVELS["x86-64"]) is resolve_target("x86-64")
    with pytest.raises(
        UnsupportedError, match=r"unknown target 'arm'; choose from host, cuda, x86-64, .*aarch64"
    ):
        resolve_target("arm")


def test_a_back_end_names_its_own_targets():
    assert resolve_target("riscv64:spacemit-x60").vector_bytes == 32
    with pytest.raises(UnsupportedError, match=r"choose from .*hexagon"):
        resolve_target("hvx")


def test_an_architecture_with_no_back_end_is_refused():
    with pytest.raises(UnsupportedError, match=r"unknown architecture 'mips'; choose from .*riscv64"):
        tensmith.compile(scaler(), target=Target("mine", "mips", (), 16, 32))
