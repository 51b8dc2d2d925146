import numpy as np
import pytest

from tensmith.base.target import LEVELS
from tensmith.collectives import code
from tensmith.collectives.native import waiting
from tests.collectives.ranks import on_ranks
from tests.native import assembly_of


def double(c):
    c.allreduce(values := np.ones(3), values)
    assert (values == 2).all()


def test_code_is_compiled_once_and_again_only_if_its_entry_is_damaged(empty_cache, monkeypatch):
    compiled, compile_ = [], code._compile
    monkeypatch.setattr(code, "_compile", lambda functions: compiled.append(1) or compile_(functions))
    on_ranks(2, double)
    on_ranks(2, double)
    entries = sorted(empty_cache.glob("*.code"))
    assert len(compiled) == len(entries)
    entries[0].write_bytes(entries[0].read_bytes()[:-1])
    on_ranks(2, double)
    assert len(compiled) == len(entries) + 1


@pytest.mark.parametrize(
    ("function", "instruction"), [(waiting.raise_flag, "stlr"), (waiting.await_flag, "ldar")]
)
def test_flags_release_and_acquire_on_a_weakly_ordered_cpu(function, instruction):
    assert instruction in assembly_of(function(), LEVELS["aarch64"])
