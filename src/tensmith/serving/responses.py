"""`POST /v1/responses`, which here keeps no state."""

import time
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from starlette.requests import Request
from starlette.responses import Response

from tensmith.serving import fields
from tensmith.serving.bodies import Fields, read_body
from tensmith.serving.errors import RefusalError
from tensmith.serving.response_events import ResponseEvents
from tensmith.serving.sending import new_id, streamed, whole


class _Text(Struct):
    type: Literal["input_text", "output_text", "reasoning_text"]
    text: str


class _Item(Struct):
    """Clients send back all that they got, so other fields are passed over."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[_Text] | None = None
    call_id: str = ""
    name: str = ""
    arguments: str = ""
    output: str | list[_Text] = ""


class _Tool(fields.Function, kw_only=True):
    type: Literal["function"]


class _Format(fields.JsonSchema, kw_only=True):
    type: fields.FormatType = "text"


class _TextOptions(Fields):
    format: _Format = field(default_factory=_Format)


class _Reasoning(Fields):
    effort: fields.Effort | None = None
    summary: Literal["auto"] | None = None  # there is none, since all of it is given


class _Request(fields.ChatSampling, kw_only=True):
    input: str | list[_Item]
    instructions: str | None = None
    max_output_tokens: fields.Count | None = None
    text: _TextOptions = field(default_factory=_TextOptions)
    reasoning: _Reasoning = field(default_factory=_Reasoning)
    tools: Annotated[list[_Tool], Meta(max_length=fields.MOST_TOOLS)] | None = None
    tool_choice: fields.ToolMode | _Tool = "auto"
    top_logprobs: fields.TopCount | None = None
    include: list[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] | None = None
    truncation: Literal["disabled"] = "disabled"
    background: bool = False


async def responses(request: Request) -> Response:
    body, model = await read_body(request, _Request), request.app.state.model
    if body.background:
        raise RefusalError("background needs state, and this server keeps none", "background")
    wants_logprobs = "message.output_text.logprobs" in (body.include or ())
    messages, chat = _messages(body), body.chat_options(list(body.tools or ()), body.tool_choice)
    if body.reasoning.effort:
        chat["variables"] |= model.effort_variables(body.reasoning.effort, "reasoning.effort")
    options = {
        "max_tokens": body.max_output_tokens,
        "logprobs": body.top_logprobs or (0 if wants_logprobs else None),
        "schema": fields.schema_of(body.text.format.type, body.text.format, "text.format"),
    }
    updates = await request.app.state.generator.start(
        request, lambda: iter([model.chat(messages, body.options(0, **options), chat)])
    )
    echoed = "instructions max_output_tokens metadata parallel_tool_calls temperature text tool_choice top_p"
    head = {name: getattr(body, name) for name in echoed.split()} | {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": request.app.state.model_name,
        "tools": body.tools or [],
        "store": False,
    }
    events = ResponseEvents(model, head)
    if body.stream:
        return streamed(events.of(updates), events.failure)
    *_, last = [event async for event in events.of(updates)]
    return whole(last["response"])


def _messages(body: _Request) -> list[dict[str, Any]]:
    """An assistant's reasoning, words and calls are items apart, and one message to a template."""
    messages: list[dict[str, Any]] = []
    if body.instructions is not None:
        messages.append({"role": "system", "content": body.instructions})
    for item in [_Item(role="user", content=body.input)] if isinstance(body.input, str) else body.input:
        if item.type == "function_call_output":
            messages.append({"role": "tool", "content": _joined(item.output), "tool_call_id": item.call_id})
        elif item.type == "message" and (item.role is None or item.content is None):
            raise RefusalError("a message needs a role and content", "input")
        elif item.type == "message" and item.role and item.role != "assistant":
            messages.append({"role": fields.templates_role(item.role), "content": _joined(item.content)})
        else:
            last = messages[-1] if messages else {}
            if last.get("role") != "assistant" or (last["content"] and item.type != "function_call"):
                messages.append(last := {"role": "assistant", "content": ""})
            if item.type == "function_call":
                call = fields.templates_call(item.call_id, item.name, item.arguments, "input")
                last.setdefault("tool_calls", []).append(call)
            else:
                last["content" if item.type == "message" else "reasoning_content"] = _joined(item.content)
    return messages


def _joined(content: str | list[_Text] | None) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content or ())
