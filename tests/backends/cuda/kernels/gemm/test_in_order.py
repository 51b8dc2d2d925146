"""A language model's products are right, and a row's result has the same bits beside any others."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

from tensmith.ir.graph.node import constant
from tensmith.ops.experts import expert_linear
from tensmith.ops.linear import coding_of, linear
from tests.backends.cpu.kernels.quantised.test_linear import quantised
from tests.backends.cuda.kernels.compiled import Compiled
from tests.backends.cuda.kernels.gemm.test_tiles import spilled_bytes
from tests.compiler.harness import normal, tensor
from tests.llm.test_gguf import repacked


def stored(outputs, depth, form):
    """The operands, their coding and their values. `form` is a type of float, or a count of bits."""
    if not isinstance(form, int):
        w = normal(outputs, depth).astype(form)
        return [constant(w)], None, w.astype(float)
    (codes, scales, _), w = quantised(outputs, depth, form, 32)
    return [codes, scales], coding_of(codes, scales, None, form, rounds=True), w


@pytest.mark.parametrize(
    ("depth", "form"), [(47, np.float16), (258, np.float32), (1032, bfloat16), (1056, 8), (1056, 4)]
)
def test_a_row_has_the_same_bits_among_any_number(depth, form):
    (parts, coding, w), x, rows = stored(37, depth, form), tensor("x", "m", depth), normal(43, depth)
    compiled = Compiled([x], linear(x, *parts, coding=coding, in_order=coding is None))
    compiled.check(lambda a: a @ w.T, [rows], [rows[:0]])
    every, *fewer = compiled.run(*([rows[-count:]] for count in (43, 1, 2, 3, 32, 33)))
    assert all(np.array_equal(each, every[-len(each) :]) for each in fewer)


def test_a_fixed_count_of_rows_has_those_bits_too():
    (parts, _, _), rows = stored(37, 264, bfloat16), normal(40, 264)
    inputs = [tensor("x", count, 264) for count in (40, 1, 5)]
    every, *fewer = (
        Compiled([x], linear(x, *parts, in_order=True)).run([rows[: x.shape[0]]])[0] for x in inputs
    )
    assert all(np.array_equal(each, every[: len(each)]) for each in fewer)


@pytest.mark.parametrize("name", ["q4_k", "q5_0", "q6_k", "mxfp4"])
def test_blocks_from_a_file_keep_their_values(name):
    (coded, w), x = repacked(name, 37, 512), tensor("x", "m", 512)
    y = linear(x, *map(constant, coded.parts), coding=coded.coding)
    Compiled([x], y).check(lambda a: a @ w.T, [normal(1, 512)], [normal(35, 512)])


def by_expert(outputs, depth, form, experts):
    (parts, coding, w), x = stored(experts * outputs, depth, form), tensor("x", "m", depth)
    chosen = tensor("chosen", "m", dtype="int64")
    y = expert_linear(x, *parts, chosen, experts=experts, coding=coding, in_order=True)
    return Compiled([x, chosen], y), w.reshape(experts, outputs, depth)


@pytest.mark.parametrize("form", [bfloat16, 4])
def test_each_row_takes_its_expert(form):
    compiled, w = by_expert(96, 160, form, 6)
    rows, chosen = normal(29, 160), np.repeat([0, 1, 2, 4, 5], [1, 2, 13, 11, 2])
    cases = [[rows[part], chosen[part]] for part in (slice(None), slice(-1, None), slice(-12, None))]
    compiled.check(lambda a, experts: np.einsum("mk,mnk->mn", a, w[experts]), *cases)
    every, *fewer = compiled.run(*cases)
    assert all(np.array_equal(each, every[-len(each) :]) for each in fewer)


@pytest.mark.parametrize("chosen", [[3, 9], [3] * 24 + [9] * 16])
def test_only_the_chosen_experts_are_read_and_in_whole_sectors(chosen):
    compiled, w = by_expert(128, 1024, bfloat16, 16)
    (launch,) = compiled.launches(rows := normal(len(chosen), 1024), np.array(chosen))
    tiles = len(chosen) if len(chosen) < 8 else len(chosen) // 8
    weights = launch.fetched_bytes - launch.blocks // tiles * rows.nbytes
    assert 1 <= weights / (tiles * w[0].size * 2) < 1.02
    assert launch.bank_conflicts == 0 and launch.used_bytes >= 0.99 * launch.fetched_bytes


@pytest.mark.parametrize("form", [bfloat16, 8])
def test_nothing_spills(form, tmp_path):
    (parts, coding, _), x = stored(64, 2048, form), tensor("x", "m", 2048)
    dense = Compiled([x], linear(x, *parts, coding=coding, in_order=True))
    for compiled in (dense, by_expert(32, 2048, form, 2)[0]):
        assert set(spilled_bytes(*compiled.ptx, "sm_90", tmp_path)) == {0}
