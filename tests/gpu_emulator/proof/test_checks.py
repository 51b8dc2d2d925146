"""The emulator notices each kind of mistake that the tests of the back end rely on it for."""

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_array_equal

from tests import gpu_emulator
from tests.gpu_emulator.gpu import DriverError, check, context, download, kernel, run, upload

pytestmark = pytest.mark.cuda

OWN_WORD_OF_TILE = "mov.u32 %r3, tile; mad.lo.u32 %r3, %i, 4, %r3;"


def words(body, count=64, **geometry):
    """What a kernel leaves in an array that held 0, 1, 2 and so on."""
    return run(kernel(body), np.arange(count, dtype=np.uint32), **geometry)[0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.u32 %r3, [%own+132];", r"thread \(31, 0, 0\): out-of-bounds global read"),
        ("st.global.u32 [%own+-4], %i;", "out-of-bounds global write"),
        ("ld.global.v2.u32 {%r3, %r4}, [%own];", "misaligned global read of 8 bytes"),
        ("st.shared.u32 [tile+8192], %i;", "out-of-bounds shared write"),
        (
            "setp.lt.u32 %p0, %i, 8; @%p0 bra a; bar.sync 0; bra b; a: bar.sync 1; b: ret;",
            "divergent barrier",
        ),
        ("wgmma.fence.sync.aligned;", "unknown instruction"),
        ("add.novel.u32 %r3, %i, 1;", "unknown instruction"),
    ],
)
def test_a_bad_kernel_is_a_fault_that_says_why(body, message):
    with pytest.raises(DriverError, match=message):
        words(body)


@pytest.mark.parametrize(
    "geometry", [{"block": 1025}, {"block": (1, 1, 65)}, {"grid": 0}, {"grid": (1, 65536)}, {"shared": 2**18}]
)
def test_launch_limits_hold(geometry):
    with pytest.raises(DriverError, match="INVALID_VALUE"):
        words("ret;", **geometry)


def test_fresh_memory_is_nan():
    assert np.isnan(words("ld.shared.u32 %r3, [tile]; st.global.u32 [%own], %r3;", 32).view(np.float32)).all()
    with context():
        address = int(check(cu.cuMemAlloc(64)))
        fresh = download(address, np.empty(16, np.float32))
        check(cu.cuMemFree(address))
    assert np.isnan(fresh).all()


@pytest.mark.parametrize(("pending", "arrives"), [(0, True), (1, False)])
def test_an_asynchronous_copy_lands_only_at_its_wait(pending, arrives):
    result = words(
        f"""{OWN_WORD_OF_TILE} cp.async.ca.shared.global [%r3], [%own], 4; cp.async.commit_group;
        cp.async.wait_group {pending}; ld.shared.u32 %r4, [%r3]; st.global.u32 [%own], %r4;""",
        32,
    )
    assert np.array_equal(result, np.arange(32)) == arrives


def test_a_missing_barrier_shows_in_the_order_and_as_a_race():
    swap = f"""{OWN_WORD_OF_TILE} st.shared.u32 [%r3], %i; BARRIER
        xor.b32 %r3, %r3, 128; ld.shared.u32 %r4, [%r3]; st.global.u32 [%own], %r4;"""
    with gpu_emulator.settings(races=1):
        assert_array_equal(words(swap.replace("BARRIER", "bar.sync 0;"), block=64), np.arange(64) ^ 32)
        with pytest.raises(DriverError, match="race"):
            words(swap.replace("BARRIER", ""), block=64)
    results = set()
    for order in ("forward", "reverse"):
        with gpu_emulator.settings(order=order):
            results.add(words(swap.replace("BARRIER", ""), block=64).tobytes())
    assert len(results) == 2


@pytest.mark.parametrize(("stride", "conflicts"), [(0, 0), (1, 0), (2, 1), (32, 31), (33, 0)])
def test_bank_conflicts_are_counted(stride, conflicts):
    with gpu_emulator.counting() as launches:
        words(f"mov.u32 %r3, tile; mad.lo.u32 %r3, %i, {4 * stride}, %r3; ld.shared.u32 %r4, [%r3];")
    assert launches[0].bank_conflicts == conflicts


@pytest.mark.parametrize(("stride", "sectors"), [(1, 4), (2, 8), (8, 32), (16, 32)])
def test_sectors_are_counted(stride, sectors):
    with gpu_emulator.counting() as launches:
        words(f"mad.wide.u32 %d0, %i, {4 * stride}, %all; ld.global.u32 %r3, [%d0];", 512)
    assert (launches[0].fetched_bytes, launches[0].used_bytes) == (32 * sectors, 128)


def test_allocations_are_tracked_and_a_call_can_be_made_to_fail():
    with context():
        before = gpu_emulator.live()
        address = upload(np.zeros(10))
        with gpu_emulator.failing(1) as failed, pytest.raises(DriverError, match="UNKNOWN"):
            check(cu.cuMemFree(address))
        assert "cuMemFree" in failed[0] and gpu_emulator.live()["allocations"] == before["allocations"] + 1
        check(cu.cuMemFree(address))
        assert gpu_emulator.live() == before
