"""`POST /v1/embeddings`. The inputs that wait together, from any requests, share runs."""

import asyncio
import base64
from collections import deque
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from starlette.requests import Request
from starlette.responses import Response

from tensmith.serving.bodies import Body, disconnection, read_body
from tensmith.serving.completions import one_or_many
from tensmith.serving.errors import RefusalError, client_gone, queue_full
from tensmith.serving.metrics import Metrics
from tensmith.serving.sending import whole
from tensmith.serving.sentences import SentenceModel

MOST_INPUTS = 2048
_BATCH_TOKENS = 2048  # with their padding

_Input = tuple[list[int], "asyncio.Future[NDArray[np.float32]]"]


class _Embeddings(Body, kw_only=True):
    input: str | list[str | int | list[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


class Batcher:
    def __init__(self, model: SentenceModel, queue: int, metrics: Metrics) -> None:
        self._model, self._room, self._metrics = model, queue + 1, metrics
        self._requests: deque[list[_Input]] = deque()  # what is left of each, the shortest input last
        self._worker: asyncio.Task[None] | None = None
        metrics.waiting.set_function(lambda: len(self._requests))

    async def embed(self, request: Request, texts: list[list[int]]) -> list[NDArray[np.float32]]:
        if len(self._requests) >= self._room:
            raise queue_full(self._room)
        inputs: list[_Input] = [(ids, asyncio.Future()) for ids in texts]
        self._requests.append(left := sorted(inputs, key=lambda each: -len(each[0])))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        rows = asyncio.gather(*(future for _, future in inputs))
        watcher = asyncio.create_task(disconnection(request))
        watcher.add_done_callback(lambda _: rows.cancel())
        try:
            return await rows
        except asyncio.CancelledError:
            if watcher.done():
                raise client_gone() from None
            raise
        finally:
            watcher.cancel()
            self._requests = deque(each for each in self._requests if each is not left)

    async def _work(self) -> None:
        while batch := self._next_batch():
            try:
                with self._metrics.running.track_inprogress():
                    rows = await asyncio.to_thread(self._model.embed, [ids for ids, _ in batch])
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
                continue
            for (ids, future), row in zip(batch, rows):
                self._metrics.prompt_tokens.inc(len(ids))
                if not future.done():
                    future.set_result(row)

    def _next_batch(self) -> list[_Input]:
        """Requests take turns, so that a large one does not hold up the others."""
        batch: list[_Input] = []
        longest = 0
        while self._requests:
            longest = max(longest, len(self._requests[0][-1][0]))
            if batch and longest * (len(batch) + 1) > _BATCH_TOKENS:
                break
            inputs = self._requests.popleft()
            batch.append(inputs.pop())
            if inputs:
                self._requests.append(inputs)
        return batch


async def embeddings(request: Request) -> Response:
    body, model = await read_body(request, _Embeddings), request.app.state.model
    if body.dimensions not in (None, model.width):
        raise RefusalError(f"dimensions must be this model's own, {model.width}", "dimensions")
    if len(given := one_or_many(body.input, "input")) > MOST_INPUTS:
        raise RefusalError(f"input may have at most {MOST_INPUTS} items", "input")
    texts = await asyncio.to_thread(lambda: [*map(model.ids_of, given)])
    rows, tokens = await request.app.state.batcher.embed(request, texts), sum(map(len, texts))
    is_text = body.encoding_format == "float"
    encoded = (row.tolist() if is_text else base64.b64encode(row.astype("<f4")).decode() for row in rows)
    return whole(
        {
            "object": "list",
            "model": request.app.state.model_name,
            "data": [{"object": "embedding", "index": n, "embedding": row} for n, row in enumerate(encoded)],
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
    )
