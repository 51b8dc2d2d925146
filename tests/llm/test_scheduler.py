"""Batching, sharing and the cache's budget, on a model whose next id depends on all that its pages hold."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensmith import InputError, llm
from tensmith.llm.page_pool import PagePool
from tensmith.llm.stores import CHUNK_TOKENS, Budget, Store
from tensmith.runtime.pages import PAGE
from tests.llm.checkpoints import random_ids
from tests.llm.scripted import scripted_model
from tests.llm.tiny_tokenizers import EOS

STATE = Store(is_state=True)
KINDS = {"full": [Store()], "window": [Store(20)], "both": [Store(), Store(100)], "state": [Store(), STATE]}
with_each_kind = pytest.mark.parametrize("stores", KINDS.values(), ids=KINDS)


class Rambler:
    def __init__(self, folder, capacity=200, stores=None):
        self.model, self.backend = scripted_model(llm.LanguageModel, folder, capacity=capacity, stores=stores)

    def stream(self, prompt, count):
        return self.model.generate_ids(prompt, max_tokens=count, logit_bias={EOS: -1000})

    def expected(self, prompt, count):
        ids = list(prompt)
        for _ in range(count):
            logits = self.backend.logits(ids)
            logits[EOS] = -1000
            ids.append(int(logits.argmax()))
        return ids[len(prompt) :]

    def at_once(self, prompts, count):
        barrier = threading.Barrier(len(prompts))

        def read(prompt):
            stream = self.stream(prompt, count)
            barrier.wait()
            return list(stream)

        with ThreadPoolExecutor(len(prompts)) as pool:
            assert list(pool.map(read, prompts)) == [self.expected(prompt, count) for prompt in prompts]


def test_threads_share_steps_with_each_other_and_with_prompts(tmp_path):
    rambler = Rambler(tmp_path)
    rambler.backend.delay = 0.04
    rambler.at_once([random_ids(length, length) for length in (3, 4, 5, 6, 7, 4 * CHUNK_TOKENS)], 12)
    steps = rambler.backend.steps
    assert [1] * 6 in steps and any(1 in step and max(step) > PAGE for step in steps)
    assert all(sum(count for count in step if count > 1) <= CHUNK_TOKENS for step in steps)


@with_each_kind
def test_a_shared_prompt_is_computed_once(tmp_path, stores):
    rambler, shared = Rambler(tmp_path, stores=stores), random_ids(2000)
    rambler.at_once([[*shared, user] for user in range(8)], 3)
    assert sum(map(sum, rambler.backend.steps)) < len(shared) + 8 * PAGE


@with_each_kind
def test_streams_that_do_not_fit_together_take_turns(tmp_path, stores):
    rambler, prompts = Rambler(tmp_path, 3, stores), [random_ids(PAGE + 50, seed) for seed in range(4)]
    rambler.at_once(prompts, 40)
    in_one_thread = zip(*zip(*(rambler.stream(prompt, 20) for prompt in prompts)))
    assert [*map(list, in_one_thread)] == [rambler.expected(prompt, 20) for prompt in prompts]


def test_a_stream_that_nobody_reads_gives_up_its_pages(tmp_path):
    rambler, prompt = Rambler(tmp_path, capacity=2), random_ids(100)
    first = next(paused := rambler.stream(prompt, 5))
    rambler.at_once([random_ids(100, 1)], 5)
    assert [first, *paused] == rambler.expected(prompt, 5)


def test_it_does_so_while_another_keeps_running(tmp_path):
    rambler = Rambler(tmp_path, capacity=10)
    rambler.backend.delay = 0.05
    next(paused := rambler.stream(random_ids(4 * PAGE), 5))
    with ThreadPoolExecutor(1) as pool, rambler.stream([5], PAGE - 2) as busy:
        next(busy)
        reading = pool.submit(list, busy)
        next(rambler.stream(random_ids(5 * PAGE, 1), 1))
        assert not reading.done()
    paused.close()


def test_a_stream_that_waits_for_pages_starts_once_their_holder_ends(tmp_path, monkeypatch):
    monkeypatch.setattr("tensmith.llm.scheduler._PATIENCE_SECONDS", 30)
    rambler = Rambler(tmp_path, capacity=2)
    next(holder := rambler.stream(random_ids(100), 5))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(list, rambler.stream(random_ids(100, 1), 1))
        time.sleep(0.05)
        holder.close()
        assert waiting.result(timeout=10)


def test_the_budget_limits_one_stream_too(tmp_path):
    rambler = Rambler(tmp_path, capacity=2)
    assert len(list(stream := rambler.stream([5], 500))) == 2 * PAGE - 1 and stream.finish_reason == "length"
    with pytest.raises(InputError, match="cache_mb has room for only 128"):
        rambler.stream([5] * 129, 1)


def test_idle_pages_go_by_least_recent_use(tmp_path):
    rambler, (a, b, c) = Rambler(tmp_path, capacity=5), (random_ids(2 * PAGE, seed) for seed in (1, 2, 3))
    for prompt in (a, b, [*a, 9], c):
        list(rambler.stream(prompt, 1))
    assert rambler.stream(a, 1).cached_tokens == 2 * PAGE - 1 and rambler.stream(b, 1).cached_tokens == 0


def test_few_idle_pages_are_kept_where_the_budget_is_large():
    table = []
    pool, seen = PagePool(Budget(Store(), 10_000, 20), lambda: set(table)), set()
    for number in range(500):
        table.clear()
        assert pool.grow(table, 1)
        pool.note(table[0], b"", [number])
        seen.update(table)
    assert 20 < len(seen) < 60


@pytest.mark.parametrize(("store", "held"), [(Store(100), 3), (STATE, 1)])
def test_a_window_or_a_state_holds_few_pages_however_long_the_sequence(tmp_path, store, held):
    rambler, prompt = Rambler(tmp_path, store.most_held(3000), [store]), random_ids(2000)
    ids = list(itertools.islice(stream := rambler.stream(prompt, 100), 90))
    assert ids == rambler.expected(prompt, 90) and rambler.model._engine.scheduler.held_pages() == held
    stream.close()
    assert rambler.stream([*prompt, *ids, 7], 1).cached_tokens == 2089


def test_a_state_is_taken_up_only_where_it_was_left(tmp_path):
    rambler, prompt = Rambler(tmp_path, stores=KINDS["state"]), random_ids(150)
    whole = prompt + list(rambler.stream(prompt, 10))
    for ids, cached in ((whole, 159), (prompt, 2 * PAGE), ([*prompt[:100], 7], PAGE)):
        assert list(stream := rambler.stream(ids, 3)) == rambler.expected(ids, 3)
        assert stream.cached_tokens == cached


def test_a_long_reply_does_not_push_out_the_state_of_its_prompt(tmp_path):
    rambler, prompt = Rambler(tmp_path, 8, [STATE]), random_ids(150)
    list(rambler.stream(prompt, 10 * PAGE))
    assert rambler.stream([*prompt, 7], 1).cached_tokens == 2 * PAGE


def test_a_state_that_an_interrupted_step_changed_is_computed_again(tmp_path, monkeypatch):
    rambler, prompts = Rambler(tmp_path, stores=KINDS["state"]), [random_ids(70, seed) for seed in (1, 2)]
    rambler.backend.delay, run, failures = 0.02, rambler.backend.run, [RuntimeError()]

    def failing_once(chunks):
        logits = run(chunks)
        if failures and [len(chunk.ids) for chunk in chunks] == [1, 1]:
            raise failures.pop()
        return logits

    monkeypatch.setattr(rambler.backend, "run", failing_once)
    with ThreadPoolExecutor(2) as pool:
        replies = [pool.submit(list, rambler.stream(prompt, 20)) for prompt in prompts]
    [(prompt, reply)] = [pair for pair in zip(prompts, replies) if not pair[1].exception()]
    assert reply.result() == rambler.expected(prompt, 20)


@with_each_kind
def test_a_crowd_that_leaves_and_stalls_changes_no_reply_and_leaves_nothing_held(tmp_path, stores):
    rambler, starts = Rambler(tmp_path, 12, stores), [random_ids(150, seed) for seed in range(3)]

    def client(seed):
        rng = random.Random(seed)
        prompt = rng.choice(starts)[: rng.randrange(150)] + random_ids(rng.randrange(1, 90), seed)
        with rambler.stream(prompt, 30) as stream:
            ids = list(itertools.islice(stream, rng.randrange(30)))
            time.sleep(rng.choice([0, 0, 0.05]))
            ids += stream if seed % 3 else []
        return ids == rambler.expected(prompt, len(ids))

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(client, range(96)))
    assert rambler.model._engine.scheduler.held_pages() == 0
