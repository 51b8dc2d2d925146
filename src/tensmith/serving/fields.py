"""The fields that the routes for generation share, and the options that they stand for."""

import json
from typing import Annotated, Any, Literal, cast, get_args

from msgspec import Meta, field

from tensmith.llm.options import Options
from tensmith.serving.bodies import Body, Fields, shallow, small_schema
from tensmith.serving.errors import RefusalError

MOST_CHOICES = 128
MOST_TOOLS = 128

Count = Annotated[int, Meta(ge=0)]
TopCount = Annotated[int, Meta(ge=0, le=20)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Stop = Annotated[str, Meta(min_length=1, max_length=256)]


class _StreamOptions(Fields):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None
    continuous_usage_stats: bool | None = None


class Sampling(Body, kw_only=True):
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1
    top_k: Annotated[int, Meta(ge=-1)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    repetition_penalty: float = 1
    logit_bias: dict[
        Annotated[str, Meta(pattern="^[0-9]{1,9}$")], Annotated[float, Meta(ge=-100, le=100)]
    ] = field(default_factory=dict)
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=32)] | None = None
    ignore_eos: bool = False
    stream: bool = False
    stream_options: _StreamOptions = field(default_factory=_StreamOptions)
    # These change no answer.
    metadata: dict[str, str] | None = None
    store: bool = False
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None

    def options(self, choice: int, **more: Any) -> Options:
        names = "temperature top_p min_p presence_penalty frequency_penalty repetition_penalty stop"
        changed = {
            "top_k": max(self.top_k, 0),
            "logit_bias": {int(id): bias for id, bias in self.logit_bias.items()},
            "seed": None if self.seed is None else self.seed % 2**64 + (choice << 64),
            "stop_at_eos": not self.ignore_eos,
        }
        return cast(Options, {name: getattr(self, name) for name in names.split()} | changed | more)


class Function(Fields, kw_only=True):
    name: Annotated[str, Meta(pattern=r"^[\w.-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class JsonSchema(Fields, kw_only=True):
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None


class ChatSampling(Sampling, kw_only=True):
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None

    def chat_options(self, functions: list[Function], tool_choice: str | Function) -> dict[str, Any]:
        if isinstance(tool_choice, Function) and tool_choice.name in get_args(ToolMode):
            raise RefusalError(f"a tool that is called {tool_choice.name!r} cannot be chosen", "tool_choice")
        tools = [
            {
                "type": "function",
                "function": {
                    key: value
                    for key in Function.__struct_fields__
                    if (value := getattr(each, key)) is not None
                },
            }
            for each in functions
        ]
        return {
            "variables": self.chat_template_kwargs or {},
            "tools": small_schema(tools, "tools"),
            "tool_choice": tool_choice if isinstance(tool_choice, str) else tool_choice.name,
            "parallel_tool_calls": self.parallel_tool_calls,
        }


FormatType = Literal["text", "json_object", "json_schema"]
Effort = Literal["none", "low", "medium", "high"]
ToolMode = Literal["auto", "none", "required"]


def schema_of(kind: FormatType, given: JsonSchema | None, param: str) -> dict[str, Any] | None:
    if kind != "json_schema":
        if given and given.schema is not None:
            raise RefusalError(f"{param} has a schema, so its type must be json_schema", param)
        return None if kind == "text" else {"type": "object"}
    if given is None or given.schema is None:
        raise RefusalError(f"{param} has no schema", param)
    return cast(dict[str, Any], small_schema(given.schema, param))


def templates_role(role: str) -> str:
    return "system" if role == "developer" else role


def templates_call(id: str, name: str, arguments: str, param: str) -> dict[str, Any]:
    """A chat template takes the arguments as an object, and not as its text."""
    try:
        decoded = shallow(json.loads(arguments or "{}"), param)
    except (ValueError, RecursionError):
        raise RefusalError(f"the arguments of the call {id!r:.60} are not JSON", param) from None
    return {"id": id, "type": "function", "function": {"name": name, "arguments": decoded}}
