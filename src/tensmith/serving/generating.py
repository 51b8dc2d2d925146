"""Runs each request's streams on a thread, which never waits for the client."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, TypeAlias

from starlette.requests import Request

from tensmith.base.resources import Closeable
from tensmith.llm.logprobs import TokenLogprob
from tensmith.llm.replies.tools import CallText
from tensmith.llm.streams import Follower, Stream
from tensmith.serving.bodies import disconnection
from tensmith.serving.errors import client_gone, queue_full
from tensmith.serving.metrics import Metrics

Streams: TypeAlias = Callable[[], Iterator[Stream[str] | None]]  # None is a chance to give up

# Sending takes cores from the model, so a reply pauses this long between chunks for each other request.
_PAUSE_SECONDS, _LONGEST_PAUSE = 0.006, 0.05


@dataclass(frozen=True)
class CallUpdate:
    """More of a call's arguments. Only its first has the `name`."""

    index: int
    name: str | None
    arguments: str
    is_complete: bool


def call_updates(calls: list[CallText], sent: list[CallText]) -> list[CallUpdate]:
    """What `calls` have beyond those that were `sent`, which are brought up to date."""
    updates, known = [], len(sent)
    for index in range(max(known - 1, 0), len(calls)):
        call = calls[index]
        if index >= known:
            updates.append(CallUpdate(index, call.name, call.arguments, call.is_complete))
        elif call != sent[index]:
            updates.append(
                CallUpdate(index, None, call.arguments[len(sent[index].arguments) :], call.is_complete)
            )
        sent[index:] = [replace(call)]
    return updates


@dataclass(frozen=True)
class Update:
    """What is new in one of a request's choices. The last of each has the `ended` stream."""

    choice: int
    content: str
    reasoning: str
    calls: list[CallUpdate]
    logprobs: list[TokenLogprob]
    ended: Stream[str] | None


class Generator(Closeable):
    def __init__(self, parallel: int, queue: int, metrics: Metrics) -> None:
        self._pool = ThreadPoolExecutor(parallel, "tensmith-serving")
        self._jobs: set[_Job] = set()
        self._room, self._metrics = parallel + queue, metrics
        metrics.running.set_function(lambda: sum(job.future.running() for job in self._jobs))
        metrics.waiting.set_function(lambda: sum(not job.future.running() for job in self._jobs))

    async def start(self, request: Request, streams: Streams) -> AsyncIterator[Update]:
        """Waits for the first update, so that a bad request is refused before a reply has begun."""
        if len(self._jobs) >= self._room:
            raise queue_full(self._room)
        self._jobs.add(job := _Job(self._pool, request, streams, self._metrics, self._jobs))
        first = await job.next()

        async def updates(update: Update | None) -> AsyncIterator[Update]:
            while update:
                yield update
                update = await job.next()

        return updates(first)

    def close(self) -> None:
        for job in self._jobs:
            job.abandon()
        self._pool.shutdown(cancel_futures=True)


class _Job:
    def __init__(
        self,
        pool: ThreadPoolExecutor,
        request: Request,
        streams: Streams,
        metrics: Metrics,
        jobs: set["_Job"],
    ) -> None:
        self.is_abandoned, self._metrics, self._jobs = False, metrics, jobs
        self._loop, self._arrival = asyncio.get_running_loop(), time.monotonic()
        self._updates: asyncio.Queue[Update | None] = asyncio.Queue()
        self._stream: Stream[str] | None = None
        self._watcher = asyncio.create_task(self._watch(request))
        self.future: Future[None] = pool.submit(self._run, streams)
        self.future.add_done_callback(lambda _: self._tell(self._end))

    async def next(self) -> Update | None:
        if update := await self._updates.get():
            return update
        if self.is_abandoned:
            raise client_gone()
        return self.future.result()

    def abandon(self) -> None:
        self.is_abandoned = True
        self.future.cancel()
        if self._stream:
            self._stream.close()  # which also ends a long prompt

    async def _watch(self, request: Request) -> None:
        await disconnection(request)
        self.abandon()

    def _end(self) -> None:
        self._watcher.cancel()
        self._updates.put_nowait(None)
        self._jobs.discard(self)

    def _tell(self, function: Callable[..., object], *arguments: Any) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(function, *arguments)

    def _run(self, streams: Streams) -> None:
        for choice, stream in enumerate(filter(None, takewhile(lambda _: not self.is_abandoned, streams()))):
            try:
                with stream as self._stream:
                    self._follow(choice, stream)
            finally:
                self._metrics.replies.labels(stream.finish_reason).inc()
                self._metrics.prompt_tokens.inc(stream.prompt_tokens)
                self._metrics.cached_tokens.inc(stream.cached_tokens)
                self._metrics.generated_tokens.inc(stream.generated_tokens)
            if self.is_abandoned:
                return

    def _follow(self, choice: int, stream: Stream[str]) -> None:
        """Token by token, since reasoning and calls give no items, and a client may leave during them."""
        follower, sent = Follower(stream), list[CallText]()
        found, thought, calls, scored = follower.findings, 0, 0, 0
        content, ended, due = "", None, 0.0
        while not (ended or self.is_abandoned):
            is_first = choice == stream.generated_tokens == 0
            try:
                content += follower.advance() or ""
            except StopIteration:
                ended = stream
            now = time.monotonic()
            if is_first and stream.generated_tokens:
                self._metrics.first_token.observe(now - self._arrival)
            if now < due and not ended and calls == len(found.tool_calls):  # text after a call must follow it
                continue
            news = found.reasoning[thought:], call_updates(found.call_texts, sent), found.logprobs[scored:]
            thought, calls, scored = len(found.reasoning), len(found.tool_calls), len(found.logprobs)
            if content or any(news) or ended:
                self._tell(self._updates.put_nowait, Update(choice, content, *news, ended))
                content, due = "", now + min((len(self._jobs) - 1) * _PAUSE_SECONDS, _LONGEST_PAUSE)
