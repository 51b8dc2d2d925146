"""Runs each request's streams on a thread, which never waits for the client."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import takewhile
from typing import TypeAlias

from starlette.requests import Request

from tensmith.base.resources import Closeable
from tensmith.llm.streams import Stream
from tensmith.serving.bodies import disconnection
from tensmith.serving.errors import client_gone, queue_full
from tensmith.serving.metrics import Metrics
from tensmith.serving.updates import Update, Updates, joined

Streams: TypeAlias = Callable[[], Iterator[Stream[str] | None]]  # None is a chance to give up

# Sending takes cores from the model, so all replies send together, after this long for each other request.
_PAUSE_SECONDS, _LONGEST_PAUSE = 0.012, 0.1


class Generator(Closeable):
    def __init__(self, parallel: int, queue: int, metrics: Metrics) -> None:
        self._pool = ThreadPoolExecutor(parallel, "tensmith-serving")
        self._jobs: set[_Job] = set()
        self._room, self._metrics = parallel + queue, metrics
        self._timer: asyncio.TimerHandle | None = None
        metrics.running.set_function(lambda: sum(job.future.running() for job in self._jobs))
        metrics.waiting.set_function(lambda: sum(not job.future.running() for job in self._jobs))

    async def start(self, request: Request, streams: Streams) -> AsyncIterator[Update]:
        """Waits for the first update, so that a bad request is refused before a reply has begun."""
        if len(self._jobs) >= self._room:
            raise queue_full(self._room)
        self._jobs.add(job := _Job(self._pool, request, streams, self._metrics, self._jobs))
        if self._timer is None:
            self._tick()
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

    def _tick(self) -> None:
        """One wake-up for all. A thread that woke the loop itself would hold up the next step."""
        for job in self._jobs:
            job.wake()
        pause = min((len(self._jobs) - 1) * _PAUSE_SECONDS, _LONGEST_PAUSE)
        self._timer = asyncio.get_running_loop().call_later(pause, self._tick) if pause > 0 else None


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
        self._made, self._ready = deque[Update](), deque[Update]()  # by the thread, and joined by the loop
        self._woken, self._has_ended = asyncio.Event(), False
        self._stream: Stream[str] | None = None
        self._watcher = asyncio.create_task(self._watch(request))
        self.future: Future[None] = pool.submit(self._run, streams)
        self.future.add_done_callback(lambda _: self._tell(self._end))

    async def next(self) -> Update | None:
        while not self._ready and (self._made or not self._has_ended):
            await self._woken.wait()
            if not self._has_ended:
                self._woken.clear()
            self._ready += joined(self._made.popleft() for _ in range(len(self._made)))
        if self._ready:
            return self._ready.popleft()
        if self.is_abandoned:
            raise client_gone()
        return self.future.result()

    def wake(self) -> None:
        if self._made:
            self._woken.set()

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
        self._has_ended = True
        self._woken.set()
        self._jobs.discard(self)

    def _tell(self, function: Callable[[], None]) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(function)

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
        updates, is_first, is_timed = Updates(choice, stream), choice == 0, choice > 0
        while not self.is_abandoned:
            update = updates.advance()
            if not is_timed and stream.generated_tokens:
                self._metrics.first_token.observe(time.monotonic() - self._arrival)
                is_timed = True
            if update:
                self._made.append(update)
                if is_first or len(self._jobs) == 1:
                    self._tell(self.wake)
                if update.ended:
                    return
                is_first = False
