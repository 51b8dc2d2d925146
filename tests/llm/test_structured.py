"""Schemas, calls of tools, and reasoning."""

import json

import jsonschema
import pytest

from tensmith import InputError, UnsupportedError, llm
from tests.llm.scripted import TOOLS, WEATHER, scripted_model, template

HI = [{"role": "user", "content": "hi"}]
OSLO, TIME = '{"name": "weather", "arguments": {"city": "Oslo"}}', '{"name": "time", "arguments": {}}'
CALLS = [llm.ToolCall("weather", {"city": "Oslo"}), llm.ToolCall("time", {})]
SHORT = {"type": "string", "maxLength": 8}
SCHEMAS = [
    WEATHER["parameters"],
    {"type": "integer", "minimum": -20, "maximum": 300},
    {"type": "array", "items": SHORT, "minItems": 1, "maxItems": 3},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"anyOf": [{"type": "null"}, {"type": "boolean"}, {"const": 'é"\n'}]},
    {"type": "string", "format": "date"},
    {"type": "array", "prefixItems": [{"type": "number", "minimum": 0, "maximum": 1}, SHORT], "items": False},
    {"type": "object", "properties": {"a": SHORT, "b": {"$ref": "#"}}, "additionalProperties": False},
]


def reply(folder, script, chat_template=None, **options):
    model, backend = scripted_model(llm.LanguageModel, folder, chat_template)
    backend.script = script
    stream = model.chat(HI, **{"tools": TOOLS} | options)
    return "".join(stream), stream.reasoning, stream.tool_calls


@pytest.mark.parametrize(
    ("markers", "script", "content", "count"),
    [
        ("<tool_call>", f"So.\n<tool_call>\n{OSLO}\n</tool_call>\n<tool_call>{TIME}</tool_call>", "So.", 2),
        ("<tool_call>", "a < b <tool> ", "a < b <tool> ", 0),
        ("[TOOL_CALLS]", f"[TOOL_CALLS] [{OSLO}, {TIME}]", "", 2),
        ("<|tool_call|>", f"<|tool_call|>[{OSLO}]", "", 1),
        ('"parameters": ', OSLO.replace("arguments", "parameters"), "", 1),
        ('"parameters": ', '{"note": 1}', '{"note": 1}', 0),
    ],
)
def test_each_form_of_call_is_parsed(tmp_path, markers, script, content, count):
    assert reply(tmp_path, script, template(markers)) == (content, "", CALLS[:count])


@pytest.mark.parametrize("start", ["", "<think>\n"])
def test_reasoning_is_kept_apart_whoever_opens_it(tmp_path, start):
    script = "<think>\nUse <tool_call>?\n</think>\n\nNo."
    assert reply(tmp_path, script, template(start=start)) == ("No.", "Use <tool_call>?", [])


def test_without_tools_a_chat_gives_all_that_the_model_says(tmp_path):
    script = "<think>a</think>b"
    assert (
        reply(tmp_path, script, tools=None) == reply(tmp_path, script, tool_choice="none") == (script, "", [])
    )


def test_a_call_is_held_to_its_tool_once_it_opens(tmp_path):
    _, _, [call] = reply(tmp_path, "<tool_call>" + OSLO.replace("Oslo", "Rome"))
    assert call.name == "weather" and call.arguments["city"] in ("Oslo", "Lima")


@pytest.mark.parametrize("markers", ["<tool_call>", "[TOOL_CALLS]", '"parameters": '])
def test_a_call_can_be_required(tmp_path, markers):
    thinking = template(f"{markers}<think>", start="<think>")
    assert reply(tmp_path, "No.", thinking, tool_choice="time") == ("", "", CALLS[1:])
    assert reply(tmp_path, "No.", template(markers), tool_choice="required")[2]


def test_calls_can_be_kept_to_one_and_one_that_is_cut_short_is_content(tmp_path):
    script = f"<tool_call>{OSLO}</tool_call>" * 2
    assert reply(tmp_path, script, parallel_tool_calls=False) == ("", "", CALLS[:1])
    content, _, calls = reply(tmp_path, script, max_tokens=20)
    assert content.startswith('<tool_call>{"name') and script.startswith(content) and not calls


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"chat_template": "<tool_call>REPLY:"}, UnsupportedError, "does not show them"),
        ({"chat_template": template("<tool_call><arg_key>")}, UnsupportedError, "form of a call"),
        ({"tools": TOOLS * 2}, InputError, "same name"),
        ({"tools": [WEATHER]}, InputError, "each of the tools must be"),
        ({"tool_choice": "rain"}, InputError, "rain"),
        ({"tools": None, "tool_choice": "required"}, InputError, "needs tools"),
        ({"schema": {}}, InputError, "together"),
        ({"tools": None, "schema": "json"}, InputError, "must be a JSON schema"),
        ({"tools": None, "schema": {"type": "array", "uniqueItems": True}}, InputError, "uniqueItems"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        reply(tmp_path, "", **options)


def assert_follows_schemas(model, count):
    finished = 0
    for seed in range(count):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        stream = model.chat(HI, schema=schema, temperature=1, seed=seed, max_tokens=80)
        text = "".join(stream)
        if stream.finish_reason == "stop":
            jsonschema.validate(json.loads(text), schema)
            finished += 1
    assert finished > 0.9 * count


def test_random_likings_follow_a_schema(tmp_path):
    assert_follows_schemas(scripted_model(llm.LanguageModel, tmp_path)[0], 80)


@pytest.mark.llm
def test_a_published_model_follows_a_schema():
    with llm.load("HuggingFaceTB/SmolLM2-135M-Instruct") as model:
        assert_follows_schemas(model, 200)
