import functools
import gc
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

from tensmith import InputError, UnsupportedError
from tensmith.collectives import (
    AlgorithmBuilder,
    AlgorithmCollection,
    AlgorithmCollectionBuilder,
    Request,
    TunedSelector,
    dsl,
)
from tests.collectives.ranks import on_ranks

SAMPLE = Path(__file__).with_name("samples") / "selector-1.json"


@pytest.fixture
def builder():
    gc.disable()
    yield AlgorithmCollectionBuilder()
    gc.enable()
    AlgorithmCollectionBuilder.reset()


@dsl.algorithm("allreduce")
def everyone_reads(ranks):
    for rank in ranks:
        rank.reduce(rank.output[0], [owner.input[0] for owner in ranks])


class Builds(AlgorithmBuilder):
    def __init__(self, result):
        self.result = result

    def build(self):
        return self.result


def names(collection):
    return [item.name for item in collection if item.collective == "allreduce"]


def test_there_is_one_builder_until_reset(builder):
    builder.add_algorithm_builder(Builds(everyone_reads))
    collection = AlgorithmCollectionBuilder().build()
    assert AlgorithmCollectionBuilder() is builder
    AlgorithmCollectionBuilder.reset()
    assert AlgorithmCollectionBuilder() is not builder
    assert names(collection) == ["one_shot", "reduce_scatter_allgather", "ring", "everyone_reads"]
    assert names(AlgorithmCollectionBuilder().build()) == names(collection)[:3]


def test_reset_runs_at_exit():
    script = (
        "import atexit; atexit.register(lambda: print(Builder() is first))\n"
        "from tensmith.collectives import AlgorithmCollectionBuilder as Builder; first = Builder()"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


@pytest.mark.parametrize("thing", [None, "ring", Builds, lambda: everyone_reads])
def test_anything_but_an_algorithm_or_its_builder_is_a_value_error(builder, thing):
    with pytest.raises(ValueError, match="expected an AlgorithmBuilder"):
        builder.add_algorithm_builder(thing)
    builder.add_algorithm_builder(Builds(thing))
    with pytest.raises(ValueError, match="not an Algorithm"):
        builder.build()


def test_the_selector_decides_then_the_fallback_then_the_default(builder):
    seen = []

    def selector(algorithms, request):
        seen.append((list(algorithms), request))
        return algorithms["everyone_reads"] if request.bytes == 8 else None

    builder.add_algorithm_builder(everyone_reads)
    builder.set_algorithm_selector(selector)
    builder.set_fallback_algorithm_selector(
        lambda algorithms, request: "ring" if request.bytes == 16 else None
    )

    def body(c):
        ran = []
        for count in (1, 2, 3, 100_000, 1):
            c.allreduce(values := np.ones(count), values)
            assert (values == 2).all()
            c.barrier()
            ran.append(c.last_algorithm)
        return ran

    ran = on_ranks(2, body, collection := builder.build())
    assert ran == [["everyone_reads", "ring", "one_shot", "reduce_scatter_allgather", "everyone_reads"]] * 2
    assert seen[0] == (names(collection), Request("allreduce", 8, "float64", workers=2, hosts=1, op="sum"))


@pytest.mark.parametrize("choice", ["tree", 3, everyone_reads])
def test_a_choice_that_is_not_on_offer_is_an_error(builder, choice):
    builder.set_algorithm_selector(lambda algorithms, request: choice)
    with pytest.raises(InputError, match="whose algorithms are direct"):
        builder.build().select(Request("gather", 4, "int8", 2))


def test_a_collection_keeps_its_scratch_until_the_last_owner_lets_go(builder):
    scratch = np.zeros(4096, np.uint8)
    alive = weakref.ref(scratch)
    first, second = (builder.build_default_algorithms(scratch, 2048, rank=0) for _ in range(2))
    del scratch
    AlgorithmCollectionBuilder.reset()
    assert pickle.loads(pickle.dumps(first)).scratch_buffer_size == 2048
    first.close()
    assert alive() is not None
    del second
    assert alive() is None


def test_a_session_tensor_given_as_scratch_is_what_algorithms_use(builder):
    def body(c):
        scratch = c.empty(1024, "uint8")
        scratch[:] = 0
        c.use(builder.build_default_algorithms(scratch, scratch.nbytes, c.rank))
        alive = weakref.ref(scratch.base.base)
        del scratch
        c.allreduce(values := np.full(100_003, 7, np.uint8), values)
        assert (values == 21).all() and 7 in np.asarray(alive())
        kept = c.collection
        c.use(builder.build())
        assert alive() is not None and kept.flag_buffer.any()
        del kept
        assert alive() is None

    on_ranks(3, body)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((0x7F00_0000, 4096, 0), "this int is not"),
        ((bytes(4096), 4096, 0), "this bytes is not"),
        ((np.zeros(4096)[::2], 4096, 0), "contiguous"),
        ((bytearray(2048), 4096, 0), "at most the buffer's 2048"),
        ((bytearray(2048), 2048, -1), "rank must be"),
    ],
)
def test_unusable_scratch_is_refused(builder, arguments, words):
    with pytest.raises(ValueError, match=words):
        builder.build_default_algorithms(*arguments)


def test_a_stored_selector_of_version_1_chooses_by_size_and_declines_other_worker_counts(builder):
    builder.set_algorithm_selector(TunedSelector.load(SAMPLE))
    requests = [Request("allreduce", size, "float32", n) for size, n in ((65535, 2), (65536, 2), (65536, 3))]
    chosen = [builder.build().select(request).name for request in requests]
    assert chosen == ["one_shot", "ring", "reduce_scatter_allgather"]


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ('"version": 1', '"version": 2', UnsupportedError),
        ("65536", '"big"', InputError),
        ("{", "", InputError),
    ],
)
def test_a_damaged_selector_is_refused(tmp_path, old, new, error):
    (tmp_path / "s.json").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(error, match=r"s\.json"):
        TunedSelector.load(tmp_path / "s.json")


def test_a_collection_made_directly_falls_back_on_the_defaults():
    assert AlgorithmCollection([]).select(Request("allreduce", 4, "float32", 2)).name == "one_shot"


def test_numpy_integers_count_chunks_and_workers():
    @dsl.algorithm("broadcast", chunks=np.int64(1), workers=np.int64(1))
    def alone(ranks):
        ranks[0].copy(ranks[0].output[0], ranks[0].input[0])

    assert dsl.Plan.from_json(alone.verify(np.int64(1)).to_json()) == alone.verify(1)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: AlgorithmCollection(["ring"]), "holds Algorithms"),
        (lambda: AlgorithmCollection(selectors=["ring"]), "a selector is a function"),
        (lambda: dsl.algorithm("allreduce")(3), "an algorithm is a function"),
        (lambda: dsl.algorithm("allreduce")(functools.partial(print)), "needs a name"),
        (lambda: dsl.algorithm("allreduce", chunks=0), "chunks must be"),
        (lambda: dsl.Plan.load(None), "expected the path"),
        (lambda: TunedSelector.load(None), "expected the path"),
        (lambda: TunedSelector(()).save(None), "expected the path"),
    ],
)
def test_mistakes_are_named_where_they_are_made(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()
