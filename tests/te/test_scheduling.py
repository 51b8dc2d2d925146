"""The rules of schedules, and the tiles that they lead to."""

import re
from types import SimpleNamespace

import numpy as np
import pytest

from tensmith import InputError, te
from tensmith.base.target import LEVELS
from tensmith.te.building import _graph, program_of


def pipeline(rows=20):
    a, r = te.placeholder("a", (rows, 2000)), te.reduce_axis(2000)
    square = te.compute(a.shape, lambda i, j: a[i, j] ** 2, "square")
    total = te.compute((rows, 4), lambda i, j: te.sum(square[i, r], r) + square[i, j], "total")
    s = te.Schedule(total)
    return SimpleNamespace(a=a, s=s, square=s[square], total=s[total], **dict(zip("ijk", s[total].loops)))


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda p: p.total.vectorize(p.j), "choose the innermost loop, k"),
        (lambda p: p.total.parallel(p.j), "a serial loop is outside it; choose i"),
        (lambda p: p.total.parallel(p.k), "share its totals; choose i"),
        (lambda p: p.total.fuse(p.j, p.k), "the legal pairs are (i, j)"),
        (lambda p: p.total.fuse(p.j, p.i), "the legal pairs are (i, j)"),
        (lambda p: p.total.split(p.i, 0), "the factor is from 1"),
        (lambda p: p.total.split(p.k, 3, "shift"), "terms twice; choose from 'cut', 'exact'"),
        (lambda p: p.total.split(p.i, 3, "round"), "choose from 'cut', 'shift', 'exact'"),
        (lambda p: p.total.reorder(p.i, p.i), "name each of i, j, k once"),
        (lambda p: p.square.unroll(p.k), "not one of its loops; choose from stage.loops: i, j"),
        (lambda p: p.total.inline(), "it is an output; choose from square"),
        (lambda p: p.square.compute_at(p.k), "after its reduction; the legal loops are total's i, total's j"),
        (lambda p: p.square.compute_at(p.square.loops[0]), "total reads it outside that loop"),
        (lambda p: p.s.cache_read(p.a, p.total), "it does not read that; choose from square"),
        (lambda p: p.s.cache_write(p.total, "global"), "choose from 'local'"),
        (lambda p: p.s[p.a], "choose from square, total"),
    ],
)
def test_an_illegal_step_gives_the_legal_choices_and_changes_nothing(step, message):
    p = pipeline()
    before = str(p.s)
    with pytest.raises(te.ScheduleError, match=re.escape(message)):
        step(p)
    assert str(p.s) == before


def test_a_step_may_not_undo_the_grounds_of_an_earlier_one():
    p = pipeline()
    p.total.parallel(p.i)
    p.square.compute_at(p.j)
    for step, message in [
        (lambda: p.total.reorder(p.j, p.i), "the parallel i must stay outermost"),
        (lambda: p.total.reorder(p.k, p.j), "after its reduction"),
        (lambda: p.total.split(p.j, 2), "would no longer be in the schedule"),
        (lambda: p.total.split(p.i, 2), "choose from j, k"),
        (lambda: p.square.parallel(p.square.loops[0]), "it runs inside total"),
    ]:
        with pytest.raises(te.ScheduleError, match=message):
            step()
    assert str(p.s).split("\n") == [
        "parallel for i:",
        "  for j:",
        "    for i:",
        "      for j:",
        "        compute square",
        "    for k:",
        "      compute total",
    ]


def test_only_short_fixed_loops_unroll():
    p = pipeline("n")
    p.total.unroll(p.i)
    with pytest.raises(te.ScheduleError, match=r"cannot unroll i, which has n iterations.*choose from j$"):
        te.build(p.s, [p.a])


def test_an_exact_split_is_checked_when_its_size_is_known():
    fixed, symbolic = pipeline(), pipeline("n")
    for p in (fixed, symbolic):
        p.total.split(p.i, 3, tail="exact")
    with pytest.raises(te.ScheduleError, match="multiple of 3, but loop i has 20 iterations; use tail='cut'"):
        te.build(fixed.s, [fixed.a])
    with te.build(symbolic.s, [symbolic.a]) as kernel:
        assert kernel(np.ones((6, 2000))).tolist() == [[2001] * 4] * 6
        with pytest.raises(InputError, match="multiple of 3, but loop i has 7 iterations"):
            kernel(np.ones((7, 2000)))


def test_a_stage_inside_a_loop_holds_only_what_the_loop_reads():
    p = pipeline("n")
    p.square.compute_at(p.total.split(p.i, 3)[0])
    (call,) = program_of(p.s, _graph(p.s, [p.a._node]), LEVELS["x86-64"]).calls
    assert call.scratch_bytes == 3 * 2000 * 4
