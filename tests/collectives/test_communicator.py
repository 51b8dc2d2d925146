import gc
import os
import threading
import time
from functools import reduce

import numpy as np
import pytest

import tensmith
from tensmith.base.dtypes import TENSOR_DTYPES
from tensmith.collectives import CollectiveError, dsl
from tensmith.collectives.communicator import Communicator
from tensmith.collectives.errors import AbortedError
from tensmith.collectives.memory import SharedMemory
from tests.collectives.ranks import always, on_ranks

SIZES = (0, 1, 17, 4099, 300_007)
ALLREDUCES = ("one_shot", "reduce_scatter_allgather", "ring")


def data(workers, count, dtype=np.int32):
    return np.random.default_rng(count).integers(-1000, 1000, (workers, count)).astype(dtype)


def placed(c, array, where):
    """A copy in shared memory on all ranks, on none, or on every other."""
    if where == "plain" or (where == "mixed" and c.rank % 2):
        return array.copy()
    result = c.empty(array.shape, array.dtype)
    result[...] = array
    return result


@pytest.mark.parametrize("workers", [1, 2, 3, 4, 8])
def test_every_collective_matches_numpy(workers):
    cases = [data(workers * workers, count // (1 + 3 * (workers > 4))) for count in SIZES]

    def body(c):
        me, root = c.rank, workers // 2
        for case in cases:
            whole = case.reshape(workers, workers, case.shape[1])  # sender, block, element
            firsts = whole[:, 0]
            for where in ("plain", "shared", "mixed"):
                for name, options, send, wanted in (
                    ("allreduce", {}, firsts[me], firsts.sum(0)),
                    ("reduce", {"root": root}, firsts[me], firsts.sum(0) if me == root else None),
                    ("reduce_scatter", {"op": "max"}, whole[me], whole[:, me].max(0)),
                    ("allgather", {}, firsts[me], firsts),
                    ("all_to_all", {}, whole[me], whole[:, me]),
                    ("broadcast", {"root": root}, firsts[me] if me == root else None, firsts[root]),
                    ("scatter", {"root": root}, whole[me] if me == root else None, whole[root, me]),
                    ("gather", {"root": root}, firsts[me], firsts if me == root else None),
                ):
                    source = None if send is None else placed(c, send, where)
                    target = None if wanted is None else placed(c, np.zeros(wanted.shape, np.int32), where)
                    getattr(c, name)(source, target, **options)
                    assert np.array_equal(target, wanted), (name, where, case.shape)
                    assert np.array_equal(source, send)
            c.barrier()

    on_ranks(workers, body)


@pytest.mark.parametrize("workers", [1, 2, 3, 8])
@pytest.mark.parametrize("name", ALLREDUCES)
def test_each_allreduce_gives_all_ranks_the_same_bits_also_in_place(name, workers):
    cases = [np.random.default_rng(1).standard_normal((workers, n), np.float32) for n in (*SIZES, 700_001)]

    def body(c):
        results = []
        for values in cases:
            for where in ("plain", "shared", "mixed"):
                send, receive = placed(c, values[c.rank], where), placed(c, values[0], where)
                c.allreduce(send, receive, "avg")
                c.allreduce(send, send, "avg")
                assert np.array_equal(send, receive) and c.last_algorithm == name
            results.append(receive.copy())
        return results

    first, *others = on_ranks(workers, body, always(name))
    for index, values in enumerate(cases):
        np.testing.assert_allclose(first[index], values.mean(0, np.float64), atol=1e-6)
        assert all(other[index].tobytes() == first[index].tobytes() for other in others)


def expected(values, op):
    """In rank order, with 16-bit floats computed in float32."""
    if op == "avg" and values.dtype.kind in "iu":
        totals = values.astype(object).sum(0)
        return np.array([abs(t) // len(values) * (1 if t > 0 else -1) for t in totals], values.dtype)
    wide = values.astype(np.float32) if values.dtype.name in ("float16", "bfloat16") else values
    function = {"prod": np.multiply, "min": np.minimum, "max": np.maximum}.get(op, np.add)
    with np.errstate(all="ignore"):
        result = reduce(function, wide)
        return (result / len(values) if op == "avg" else result).astype(values.dtype)


@pytest.mark.parametrize("name", [*TENSOR_DTYPES, "complex64"])
def test_reductions_are_exact_for_every_type(name):
    dtype, rng = (
        np.dtype(TENSOR_DTYPES[name].numpy if name in TENSOR_DTYPES else name),
        np.random.default_rng(2),
    )
    ops = {"bool": ["sum", "prod", "min", "max"], "complex64": ["sum"]}.get(name)
    if dtype.kind in "iu":
        values = rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (3, 301), dtype, endpoint=True)
    elif name == "bool":
        values = rng.random((3, 301)) < 0.5
    else:
        values = (rng.standard_normal((3, 301)) * (1 + 2j if ops else 30)).astype(dtype)
        values[[0, 1, 2, 1, 2], [0, 1, 2, 300, 4]] = [np.nan, np.nan, np.nan, np.nan, np.inf]

    def body(c):
        for op in ops or ("sum", "prod", "min", "max", "avg"):
            result, local = np.empty((2, 301), dtype)
            c.allreduce(values[c.rank], result, op)
            c.combine(local, list(values), op)
            assert np.array_equal(result, expected(values, op), equal_nan=True), op
            assert np.array_equal(local, result, equal_nan=True)

    on_ranks(3, body)


def test_an_integer_average_avoids_algorithms_whose_partial_sums_overflow():
    def body(c):
        values = np.full(5, 100 + c.rank, np.int8)
        c.allreduce(values, values, "avg")
        return values.tolist(), c.last_algorithm

    assert on_ranks(3, body, always("ring")) == [([101] * 5, "one_shot")] * 3


def test_strided_unaligned_and_overlapping_arrays_work_after_a_plain_call_of_the_same_size():
    values = data(2, 6000)

    def body(c):
        mine, wanted = values[c.rank], values.sum(0)
        c.allreduce(mine, np.empty_like(mine))
        wide = np.zeros((6000, 2), np.int32)
        wide[:, 0] = mine
        c.allreduce(wide[:, 0], wide[:, 1])
        assert np.array_equal(wide.T, [mine, wanted])
        unaligned = np.zeros(24_001, np.uint8)[1:].view(np.int32)
        c.allreduce(mine, unaligned)
        assert np.array_equal(unaligned, wanted)
        line = placed(c, np.append(mine, mine[:7]), "shared")
        c.allreduce(line[:-7], line[7:])
        assert np.array_equal(line[7:], wanted)
        both = placed(c, mine, "shared")
        c.all_to_all(both, both)
        assert np.array_equal(both, values.reshape(2, 2, -1)[:, c.rank].ravel())

    on_ranks(2, body)


def test_an_algorithm_may_write_to_its_peers():
    @dsl.algorithm("allreduce", chunks=lambda workers: workers)
    def pushing(ranks):
        for rank in ranks:
            for peer in rank.peers:
                rank.copy(peer.scratch[rank.index], rank.input[peer.index])
            rank.signal(*rank.peers)
            rank.wait(*rank.peers)
            parts = [rank.input[rank.index], *(rank.scratch[peer.index] for peer in rank.peers)]
            rank.reduce(rank.output[rank.index], parts)
            for peer in rank.peers:
                rank.copy(peer.output[rank.index], rank.output[rank.index])
            rank.signal(*rank.peers)
            rank.wait(*rank.peers)

    def body(c):
        for count in SIZES:
            for where in ("plain", "shared", "mixed"):
                values = placed(c, data(3, count)[c.rank], where)
                c.allreduce(values, values)
                assert np.array_equal(values, data(3, count).sum(0)) and c.last_algorithm == "pushing"

    on_ranks(3, body, always(pushing))


def test_back_to_back_calls_of_changing_sizes_never_see_stale_data():
    def body(c):
        rng, shared = np.random.default_rng(0), c.empty((2, 40_000), "int32")
        for turn in range(400):
            count = int(rng.choice([1, 300, 2000, 40_000]))
            send, receive = shared[:, :count] if (turn + c.rank) % 3 else np.empty((2, count), np.int32)
            send[:] = turn + c.rank
            c.allreduce(send, receive)
            assert receive.min() == receive.max() == 4 * turn + 6
            c.broadcast(send, receive, root=turn % 4)
            assert receive.min() == receive.max() == turn + turn % 4

    on_ranks(4, body)


def test_messages_arrive_in_order_and_small_ones_do_not_block():
    messages = [data(1, count)[0] for count in (*SIZES, 1_000_003, 5)]

    def body(c):
        for turn in range(100):
            c.send(np.array([c.rank, turn]), 1 - c.rank)
        for turn in range(100):
            c.receive(small := np.empty(2, int), 1 - c.rank)
            assert small.tolist() == [1 - c.rank, turn]
        for message in messages:
            if c.rank:
                c.receive(arrived := np.empty_like(message), 0)
                assert np.array_equal(arrived, message)
            else:
                c.send(message, 1)

    on_ranks(2, body)


def test_groups_run_their_own_collectives():
    def body(c):
        group = c.split(c.rank % 2)
        values = placed(c, np.full(5000, c.rank), "shared")
        for _ in range(1 + c.rank % 2):
            group.allreduce(values, values)
        assert c.split(c.rank % 2) is group
        c.barrier()
        return group.rank, group.size, int(values[-1])

    assert on_ranks(5, body) == [(0, 3, 6), (0, 2, 8), (1, 3, 6), (1, 2, 8), (2, 3, 6)]


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (lambda c, x: c.allreduce(x[:5], x[:5]), r"allreduce \(sum\) of 5 float32"),
        (lambda c, x: c.allreduce(x.view(np.int32), x.view(np.int32)), "of 9000 int32"),
        (lambda c, x: c.allreduce(x, x, "max"), r"allreduce \(max\)"),
        (lambda c, x: c.broadcast(x, x, root=2), "broadcast of 9000 float32 with root 2"),
        (lambda c, x: c.barrier(), "barrier"),
        (lambda c, x: c.sync(), "no collective"),
    ],
)
def test_a_mismatch_raises_on_every_rank_and_harms_nothing(other, words):
    def body(c):
        values = placed(c, np.ones(9000, np.float32), "mixed")
        with pytest.raises(CollectiveError, match=words):
            other(c, values) if c.rank == 2 else c.allreduce(values, values)
        assert (values == 1).all()
        c.allreduce(values, values)
        assert (values == 3).all()

    on_ranks(3, body)


def test_ranks_that_choose_different_algorithms_raise():
    collections = [always("ring"), always("one_shot")]

    def body(c):
        c.use(collections[c.rank])
        with pytest.raises(CollectiveError, match="another algorithm"):
            c.allreduce(np.ones(4), np.ones(4))

    on_ranks(2, body)


def test_a_message_of_the_wrong_size_raises_and_is_dropped():
    def body(c):
        if c.rank == 0:
            c.send(np.ones(400_000), 1)
            return c.send(np.arange(3), 1)
        with pytest.raises(
            CollectiveError, match=r"receive of 3 int64, but rank 0 called send of 400000 float64"
        ):
            c.receive(arrived := np.zeros(3, int), 0)
        c.receive(arrived, 0)
        assert arrived.tolist() == [0, 1, 2]

    on_ranks(2, body)


def test_a_cycle_of_waits_raises_and_reset_recovers():
    quiet = threading.Barrier(3)

    def body(c):
        group, values = c.split(c.rank > 0), np.ones(4)
        with pytest.raises(CollectiveError, match="waiting for each other"):
            [c.barrier, group.barrier, lambda: c.receive(values, 0)][c.rank]()
        quiet.wait()
        c.reset()
        quiet.wait()
        group.allreduce(values, values)
        c.allreduce(values, values)
        assert (values == 5).all()

    on_ranks(3, body)


def test_a_waiting_rank_sleeps_and_a_slow_peer_is_no_deadlock():
    def body(c):
        c.barrier()
        time.sleep(0.3 * c.rank)
        start = time.thread_time()
        c.barrier()
        return time.thread_time() - start

    assert on_ranks(2, body)[0] < 0.05


def test_abort_frees_waiting_ranks():
    memory = SharedMemory.create(2)
    c = Communicator(memory, 0)
    timer = threading.Timer(0.05, memory.abort)
    timer.start()
    for _ in range(2):
        with pytest.raises(AbortedError):
            c.allreduce(np.ones(3), np.ones(3))
    timer.join()
    c.close()
    memory.close()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda c, x: c.allreduce(x, np.ones(4, np.float32)), "sends float64, but its receive holds float32"),
        (lambda c, x: c.allreduce(x, x.astype(np.int64)), "holds int64"),
        (lambda c, x: c.allreduce(x, x[:3]), "needs a receive of 4, not 3"),
        (lambda c, x: c.allreduce(x, None), "must be a NumPy array"),
        (lambda c, x: c.allreduce([1.0], x), "must be a NumPy array"),
        (lambda c, x: c.allreduce(x, np.frombuffer(bytes(32))), "read-only"),
        (lambda c, x: c.allreduce(x, x.astype(">f8")), "byte order"),
        (lambda c, x: c.allreduce(x, x, "mean"), "op must be one of"),
        (lambda c, x: c.allreduce(x, x, ["sum"]), "op must be one of"),
        (lambda c, x: c.allreduce(x.astype(object), x), "not object"),
        (lambda c, x: c.allreduce(x > 0, x > 0, "avg"), "avg of bool"),
        (lambda c, x: c.reduce_scatter(x[:3], x[:1]), "cannot divide the 3 elements"),
        (lambda c, x: c.broadcast(x, x, root=2), "root must be a rank from 0 to 1"),
        (lambda c, x: c.send(x, -1), "peer must be a rank"),
        (lambda c, x: c.empty((2, -1), "float32"), "integers that are not negative"),
        (lambda c, x: c.empty(2, "float33"), "not a dtype"),
        (lambda c, x: c.empty(1 << 60, "int8"), "does not fit"),
    ],
)
def test_bad_arguments_are_named(call, words):
    def body(c):
        values = np.ones(4)
        c.allreduce(values, values)
        with pytest.raises(tensmith.TensmithError, match=words):
            call(c, values)

    on_ranks(2, body)


def test_a_dropped_tensor_returns_its_pages_and_a_kept_one_outlives_close():
    gc.collect()
    before = tensmith.live_resources(), os.listdir("/proc/self/fd")
    gc.disable()
    try:
        memory = SharedMemory.create(1)
        c = Communicator(memory, 0)
        kept, large = c.empty(3, "int32")[1:], c.empty(8 << 20, "uint8")
        large[:], kept[:], address = 1, 7, large.ctypes.data
        assert os.fstat(memory.descriptor).st_blocks * 512 >= 8 << 20
        del large
        assert os.fstat(memory.descriptor).st_blocks * 512 < 1 << 20
        assert c.empty(9 << 20, "uint8").ctypes.data == address
        c.split(0).allreduce(kept, kept)
        c.close()
        memory.close()
        with pytest.raises(tensmith.ClosedError):
            c.allreduce(kept, kept)
        assert kept.tolist() == [7, 7]
        del kept
        assert (tensmith.live_resources(), os.listdir("/proc/self/fd")) == before
    finally:
        gc.enable()
