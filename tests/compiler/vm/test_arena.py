import itertools
import random

import pytest

from tensmith.base.dtypes import uint8
from tensmith.compiler.vm.arena import plan_arena
from tensmith.compiler.vm.program import Buffer, KernelCall
from tensmith.ir.expr.size import Size, estimate
from tests.runtime.programs import COPY_BYTES, N, call


def temporary(size: Size) -> Buffer:
    return Buffer("temporary", "t", uint8, (size,))


def extents(calls: list[KernelCall], n: int) -> dict[Buffer, tuple[int, int]]:
    placed: dict[Buffer, tuple[int, int]] = {}
    for placement in plan_arena(calls):
        start = max((placed[lower][1] for lower in placement.above), default=0)
        placed[placement.buffer] = start, start + estimate(placement.buffer.shape[0], n)
    return placed


def random_calls(seed: int, count: int, reach: int) -> list[KernelCall]:
    """Each call reads up to three of the last `reach` results."""
    choices, buffers, calls = random.Random(seed), [], []
    for _ in range(count):
        operands = choices.choices(buffers[-reach:], k=choices.randint(1, 3)) if buffers else []
        buffers.append(temporary(64 * choices.choice([0, 1, 7, 100, N, 3 * N, N * N])))
        calls.append(call(COPY_BYTES, *operands, buffers[-1]))
    return calls


@pytest.mark.parametrize("seed", range(10))
def test_buffers_that_are_alive_together_never_overlap_whatever_the_sizes(seed):
    calls = random_calls(seed, count=80, reach=2 + 3 * seed)
    uses = {
        c.buffers[-1]: [i for i, user in enumerate(calls) if c.buffers[-1] in user.buffers] for c in calls
    }
    for n in (0, 1, 64, 1000):
        placed = extents(calls, n)
        for a, b in itertools.combinations(uses, 2):
            if uses[b][0] <= uses[a][-1]:
                assert placed[a][1] <= placed[b][0] or placed[b][1] <= placed[a][0]


def test_a_chain_alternates_between_two_places():
    buffers = [temporary(64 * N) for _ in range(50)]
    calls = [call(COPY_BYTES, *pair) for pair in itertools.pairwise(buffers)]
    assert set(extents(calls, 10).values()) == {(0, 640), (640, 1280)}


def test_the_gap_that_was_freed_last_is_used_first():
    cold, wall, warm, roof, new = (temporary(64) for _ in range(5))
    uses = [(cold, wall, warm, roof), (cold,), (warm,), (wall, roof, new)]
    placed = extents([call(COPY_BYTES, *buffers) for buffers in uses], 0)
    assert placed[new] == placed[warm]


def test_the_plan_grows_linearly_with_the_calls():
    placements = plan_arena(random_calls(0, count=5000, reach=2000))
    assert sum(len(placement.above) for placement in placements) <= 2 * len(placements)
