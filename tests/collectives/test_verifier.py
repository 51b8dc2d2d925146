import random
from dataclasses import replace

import pytest

from tensmith.collectives import dsl
from tensmith.collectives.defaults import DEFAULTS
from tensmith.collectives.kinds import KINDS
from tensmith.collectives.plan import Move, Signal, Wait
from tensmith.collectives.verifier import verify

each_default = pytest.mark.parametrize(
    "algorithm", DEFAULTS, ids=lambda item: f"{item.collective}-{item.name}"
)


def places(plan, kind):
    return [
        (r, i) for r, steps in enumerate(plan.steps) for i, step in enumerate(steps) if isinstance(step, kind)
    ]


def edited(plan, changes):
    """`changes` maps a rank and a step to its replacement, or to None."""
    ranks = (
        [changes.get((r, i), step) for i, step in enumerate(steps)] for r, steps in enumerate(plan.steps)
    )
    return replace(plan, steps=tuple(tuple(filter(None, steps)) for steps in ranks))


def rejection(plan):
    with pytest.raises(dsl.VerificationError) as caught:
        verify(plan)
    error = caught.value
    assert f"rank {error.rank}, step {error.step}:" in str(error)
    assert error.chunk is not None and error.chunk in str(error)
    return str(error)


@each_default
def test_the_defaults_are_right_for_any_number_of_workers(algorithm):
    for workers in (1, 2, 3, 4, 5, 8, 16):
        assert algorithm.verify(workers).workers == workers


@pytest.mark.parametrize("workers", [2, 3, 4])
@pytest.mark.parametrize("algorithm", [item for item in DEFAULTS if item.collective == "allreduce"], ids=repr)
def test_dropping_any_wait_is_rejected_with_or_without_its_signal(algorithm, workers):
    plan = algorithm.verify(workers)
    assert places(plan, Wait)
    for rank, index in places(plan, Wait):
        wait = plan.steps[rank][index]
        rejection(edited(plan, {(rank, index): None}))
        signals = [i for i, step in enumerate(plan.steps[wait.peer]) if step == Signal(rank)]
        signal = wait.peer, signals[plan.steps[rank][:index].count(wait)]
        rejection(edited(plan, {(rank, index): None, signal: None}))
        assert "deadlock" in rejection(edited(plan, {signal: None}))


@each_default
def test_misplacing_a_chunk_is_rejected(algorithm):
    rng = random.Random(5)
    for _ in range(60):
        plan = algorithm.verify(rng.choice([2, 3, 4, 8]))
        rank, index = rng.choice(places(plan, Move))
        chunks = [plan.steps[rank][index].target, *plan.steps[rank][index].sources]
        chunk = chunks[which := rng.randrange(len(chunks))]
        length = KINDS[plan.collective].blocks(chunk.buffer, chunk.rank, plan.workers) * plan.chunks
        if length > 1 and chunk.buffer != "scratch":
            chunks[which] = chunk._replace(position=(chunk.position + rng.randrange(1, length)) % length)
        else:
            chunks[which] = chunk._replace(rank=(chunk.rank + rng.randrange(1, plan.workers)) % plan.workers)
        rejection(edited(plan, {(rank, index): Move(chunks[0], tuple(chunks[1:]))}))


def sum_both(a, b):
    for rank in (a, b):
        rank.reduce(rank.output[0], [a.input[0], b.input[0]])


def waits_first(a, b):
    for rank, peer in ((a, b), (b, a)):
        rank.wait(peer)
        rank.signal(peer)


def reuses_scratch_too_soon(a, b):
    a.copy(a.scratch[0], a.input[0])
    a.signal(b)
    a.reduce(a.scratch[0], [a.input[0], b.input[0]])
    b.wait(a)
    b.reduce(b.output[0], [a.scratch[0], b.input[0]])


def pushes_unannounced(a, b):
    a.reduce(a.output[0], [a.input[0], b.input[0]])
    a.copy(b.output[0], a.output[0])


def own_first(a, b):
    for rank, peer in ((a, b), (b, a)):
        rank.reduce(rank.output[0], [rank.input[0], peer.input[0]])


@pytest.mark.parametrize(
    ("describe", "words"),
    [
        (waits_first, "rank 0, step 0: a deadlock: it waits for rank 1, which waits at step 0 for rank 0"),
        (
            reuses_scratch_too_soon,
            r"rank 1, step 1: a race: it reads rank 0's scratch\[0\], which rank 0 writes",
        ),
        (pushes_unannounced, r"rank 1, step 0: a race: it ends and returns rank 1's output\[0\]"),
        (own_first, r"rank 1's output\[0\] is reduced in another order"),
        (lambda a, b: None, r"nothing writes rank 0's output\[0\]"),
        (lambda a, b: a.copy(a.output[0], a.input[0]), r"leaves input\[0\] of rank 0 in .* of ranks 0, 1"),
        (lambda a, b: a.reduce(a.output[0], [b.input[0]] * 2), "rank 1's contribution a second time"),
        (lambda a, b: a.copy(a.input[0], b.input[0]), "inputs are read-only"),
        (lambda a, b: a.copy(a.output[-1], a.input[0]), r"output\[-1\] does not exist"),
        (lambda a, b: a.signal(a), "not one of its peers"),
        (lambda a, b: (sum_both(a, b), a.signal(b)), "rank 0, step 1: rank 1 never waits for this signal"),
    ],
)
def test_a_fault_is_named(describe, words):
    with pytest.raises(dsl.VerificationError, match=words):
        dsl.algorithm("allreduce", workers=2)(lambda ranks: describe(*ranks))


def test_only_a_plan_that_reads_each_input_before_writing_its_output_may_run_in_place():
    assert not dsl.algorithm("allreduce")(lambda ranks: sum_both(*ranks)).proved(2)[1].in_place
    assert all(item.proved(4)[1].in_place for item in DEFAULTS if item.collective == "allreduce")
