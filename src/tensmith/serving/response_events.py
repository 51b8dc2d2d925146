"""The events in which a response's items open, grow and close. The last has the whole response."""

import itertools
from collections.abc import AsyncIterator, Iterator
from typing import Any

from tensmith.llm.streams import Follower, Stream
from tensmith.serving.errors import RefusalError
from tensmith.serving.language import ServedModel
from tensmith.serving.sending import Json, new_call_id, new_id
from tensmith.serving.updates import CallUpdate, Update


class ResponseEvents:
    def __init__(self, model: ServedModel, head: Json) -> None:
        self._model, self._head, self._numbers = model, head, itertools.count()
        self._output: list[Json] = []
        self._item: Json = {}  # the open one, as it was announced
        self._part: Json = {}  # its one part
        self._logprobs: list[Json] = []  # of tokens that have given no text yet

    async def of(self, updates: AsyncIterator[Update]) -> AsyncIterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress"))
        async for update in updates:
            for event in self._apply(update):
                yield event

    def failure(self, refusal: RefusalError) -> Json:
        error = {
            "code": "server_error" if refusal.status >= 500 else "invalid_prompt",
            "message": str(refusal),
        }
        return self._event("failed", response=self._response("failed") | {"error": error})

    def _apply(self, update: Update) -> Iterator[Json]:
        self._logprobs += map(self._model.described, update.logprobs)
        for call in update.calls:
            if call.name is None:  # it began before any text of this update
                yield from self._call(call)
        if update.reasoning:
            self._logprobs.clear()
            yield from self._grow("reasoning_text", update.reasoning)
        if update.content or (update.ended and not (self._output or self._item or update.calls)):
            yield from self._grow("output_text", update.content)
        for call in update.calls:
            if call.name is not None:
                yield from self._call(call)
        if stream := update.ended:
            status = "completed" if stream.finish_reason == "stop" else "incomplete"
            yield from self._close(status)
            yield self._event(status, response=self._response(status) | {"usage": _usage(stream)})

    def _grow(self, kind: str, text: str) -> Iterator[Json]:
        is_message = kind == "output_text"
        if self._part.get("type") != kind:
            own = (
                {"type": "message", "role": "assistant"}
                if is_message
                else {"type": "reasoning", "summary": []}
            )
            yield from self._open("msg_" if is_message else "rs_", own | {"content": []})
            self._part = {"type": kind, "text": ""} | (
                {"annotations": [], "logprobs": []} if is_message else {}
            )
            yield self._item_event("content_part.added", content_index=0, part=self._part)
        self._part, more = self._part | {"text": self._part["text"] + text}, {}
        if is_message:
            more["logprobs"], self._logprobs = self._logprobs, []
            self._part["logprobs"] = self._part["logprobs"] + more["logprobs"]
        yield self._item_event(f"{kind}.delta", content_index=0, delta=text, **more)

    def _call(self, call: CallUpdate) -> Iterator[Json]:
        if call.name is not None:
            item = {"type": "function_call", "call_id": new_call_id(), "name": call.name, "arguments": ""}
            yield from self._open("fc_", item)
        self._item, self._logprobs = self._item | {"arguments": self._item["arguments"] + call.arguments}, []
        if call.arguments:
            yield self._item_event("function_call_arguments.delta", delta=call.arguments)
        if call.is_complete:
            yield from self._close("completed", is_whole_call=True)

    def _open(self, prefix: str, item: Json) -> Iterator[Json]:
        yield from self._close("completed")
        self._item = item | {"id": new_id(prefix), "status": "in_progress"}
        yield self._event("output_item.added", output_index=len(self._output), item=self._item)

    def _close(self, status: str, is_whole_call: bool = False) -> Iterator[Json]:
        if self._item.get("type") == "function_call":
            status = status if is_whole_call else "incomplete"
            done = {key: self._item[key] for key in ("name", "arguments")}
            yield self._item_event("function_call_arguments.done", **done)
        if part := self._part:
            whole = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._item_event(f"{part['type']}.done", content_index=0, **whole)
            yield self._item_event("content_part.done", content_index=0, part=part)
        if self._item:
            item = self._item | {"status": status} | ({"content": [part]} if part else {})
            yield self._event("output_item.done", output_index=len(self._output), item=item)
            self._output, self._item, self._part = [*self._output, item], {}, {}

    def _response(self, status: str) -> Json:
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        return self._head | {
            "status": status,
            "output": self._output,
            "error": None,
            "incomplete_details": details,
        }

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        return self._event(name, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _usage(stream: Stream[str]) -> Json:
    return {
        "input_tokens": stream.prompt_tokens,
        "input_tokens_details": {"cached_tokens": stream.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": stream.generated_tokens,
        "output_tokens_details": {"reasoning_tokens": Follower(stream).findings.reasoning_tokens},
        "total_tokens": stream.prompt_tokens + stream.generated_tokens,
    }
