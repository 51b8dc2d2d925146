"""`POST /v1/chat/completions`."""

from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from starlette.requests import Request
from starlette.responses import Response

from tensmith.llm.streams import Follower, Stream
from tensmith.serving import fields
from tensmith.serving.bodies import Fields, read_body
from tensmith.serving.errors import RefusalError
from tensmith.serving.language import ServedModel
from tensmith.serving.sending import Json, answer, heading, new_call_id
from tensmith.serving.updates import CallUpdate, Update


class _Text(Struct):
    type: Literal["text"]
    text: str


class _Named(Struct):
    name: str
    arguments: str = ""


class _Call(Struct):
    function: _Named
    id: str = ""
    type: Literal["function"] = "function"


class _Message(Struct):
    """Clients send back all that they got, so other fields are passed over."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Text] | None = None
    name: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    function_call: None = None
    audio: None = None

    def for_template(self) -> dict[str, Any]:
        text = (
            "\n".join(part.text for part in self.content) if isinstance(self.content, list) else self.content
        )
        calls = [
            fields.templates_call(call.id, call.function.name, call.function.arguments, "messages")
            for call in self.tool_calls or ()
        ]
        return {
            "role": fields.templates_role(self.role),
            "content": text or "" if self.role == "assistant" else text,
            "name": self.name,
            "tool_calls": calls or None,
            "tool_call_id": self.tool_call_id,
            "reasoning_content": self.reasoning_content or self.reasoning,
        }


class _Tool(Fields):
    type: Literal["function"]
    function: fields.Function


class _Format(Fields):
    type: fields.FormatType = "text"
    json_schema: fields.JsonSchema | None = None


class _Chat(fields.ChatSampling, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: fields.Count | None = None
    max_completion_tokens: fields.Count | None = None
    n: Annotated[int, Meta(ge=1, le=fields.MOST_CHOICES)] = 1
    logprobs: bool = False
    top_logprobs: fields.TopCount = 0
    response_format: _Format = field(default_factory=_Format)
    tools: Annotated[list[_Tool], Meta(max_length=fields.MOST_TOOLS)] | None = None
    tool_choice: fields.ToolMode | _Tool = "auto"
    reasoning_effort: fields.Effort | None = None
    modalities: list[Literal["text"]] | None = None


async def chat_completions(request: Request) -> Response:
    body, model = await read_body(request, _Chat), request.app.state.model
    if body.top_logprobs and not body.logprobs:
        raise RefusalError("top_logprobs needs logprobs to be true", "top_logprobs")
    messages = [message.for_template() for message in body.messages]
    tool_choice = body.tool_choice.function if isinstance(body.tool_choice, _Tool) else body.tool_choice
    chat = body.chat_options([tool.function for tool in body.tools or ()], tool_choice)
    if body.reasoning_effort:
        chat["variables"] |= model.effort_variables(body.reasoning_effort, "reasoning_effort")
    options = {
        "max_tokens": body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens,
        "logprobs": body.top_logprobs if body.logprobs else None,
        "schema": fields.schema_of(
            body.response_format.type, body.response_format.json_schema, "response_format"
        ),
    }
    updates = await request.app.state.generator.start(
        request, lambda: (model.chat(messages, body.options(n, **options), chat) for n in range(body.n))
    )
    head = heading(request, "chatcmpl-", "chat.completion.chunk" if body.stream else "chat.completion")
    return await answer(head, body, body.n, _announced(updates), _Choices(model, body))


async def _announced(updates: AsyncIterator[Update]) -> AsyncIterator[Update]:
    """A choice's first chunk has only its role. OpenAI's client would count any logprobs in it twice."""
    latest = None
    async for update in updates:
        if update.choice != latest:
            yield Update(latest := update.choice, "", "", [], [], None)
        yield update


class _Choices:
    def __init__(self, model: ServedModel, body: _Chat) -> None:
        self._model, self._body = model, body
        self._begun: set[int] = set()

    def __call__(self, update: Update) -> Json:
        message: Json = {} if update.choice in self._begun else {"role": "assistant"}
        self._begun.add(update.choice)
        calls = [*map(self._call, update.calls)]
        if not self._body.stream:
            message |= {"content": None if calls else "", "refusal": None}
        parts = {"content": update.content, "reasoning_content": update.reasoning, "tool_calls": calls}
        scored = [
            self._model.described(each) for each in update.logprobs if each.id not in self._model.turn_ends
        ]
        return {
            "index": update.choice,
            "delta" if self._body.stream else "message": message | {key: x for key, x in parts.items() if x},
            "logprobs": {"content": scored, "refusal": None} if self._body.logprobs else None,
            "finish_reason": update.ended and _finish_reason(update.ended),
        }

    def _call(self, call: CallUpdate) -> Json:
        place = {"index": call.number} if self._body.stream else {}
        if call.name is None:
            return {**place, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return {**place, "id": new_call_id(), "type": "function", "function": function}


def _finish_reason(stream: Stream[str]) -> str | None:
    calls = Follower(stream).findings.call_texts
    is_calling = stream.finish_reason == "stop" and calls and all(call.is_complete for call in calls)
    return "tool_calls" if is_calling else stream.finish_reason
