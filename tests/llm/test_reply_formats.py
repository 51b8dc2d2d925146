"""Each family's reasoning and calls. The replies are written as the published templates write them."""

import json
import re

import jsonschema
import pytest

from tensmith import InputError, UnsupportedError, llm
from tensmith.llm.replies.formats import reply_format
from tensmith.llm.replies.parsers import Calling
from tensmith.llm.replies.tools import Findings, Tools
from tensmith.serving.language import ServedModel
from tests.llm.scripted import scripted_model, template

HI = [{"role": "user", "content": "hi"}]
NOTE = {
    "properties": {
        "text": {"type": "string"},
        "code": {"type": "string"},
        "count": {"type": "integer"},
        "done": {"type": "boolean"},
        "due": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "object"}},
    },
    "required": ["text"],
}
TEXT = 'It\'s "é"\n<a>, \\ }'
ARGUMENTS = {
    "code": "12",
    "count": -3,
    "done": True,
    "due": None,
    "tags": [{"a b": [1.5, "x"]}],
    "text": TEXT,
}
IN_ORDER = json.dumps({key: ARGUMENTS[key] for key in NOTE["properties"]}, ensure_ascii=False)
CALLS = [llm.ToolCall("note", ARGUMENTS), llm.ToolCall("time", {})]
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
TAGGED = {
    "code": 12,
    "count": -3,
    "done": True,
    "due": None,
    "tags": json.dumps(ARGUMENTS["tags"]),
    "text": TEXT,
}

# What a template spells, and its special tokens.
FAMILIES = {
    "qwen": ("<think><tool_call><function=<parameter=", "<tool_call> </tool_call>"),
    "lfm": ("</think>", "<|tool_call_start|> <|tool_call_end|>"),
    "gemma": (
        "<|channel>thought<|tool_call>",
        '<|channel> <channel|> <|tool_call> <tool_call|> <|"|> <|tool_response>',
    ),
    "harmony": ("<|channel|>", "<|channel|> <|message|> <|end|> <|start|> <|constrain|> <|call|> <|return|>"),
    "mistral": ("[THINK][TOOL_CALLS][ARGS]", "[THINK] [/THINK] [TOOL_CALLS] [ARGS] [CALL_ID]"),
    "phi": ("<|/tool|><think>", "<|tool_call|> <|/tool_call|> <|end|>"),
}
# Each thinks "Hm.", says "So." and makes the calls. Then come the token that ends it, and text that must not.
REPLIES = [
    (
        "qwen",
        "<think>\nHm.\n</think>\n\nSo.\n\n<tool_call>\n<function=note>\n"
        + "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in TAGGED.items())
        + "</function>\n</tool_call>\n<tool_call>\n<function=time>\n</function>\n</tool_call>",
        "</s>",
    ),
    (
        "lfm",
        f'<think>Hm.</think><|tool_call_start|>[note(code="12", count=-3, done=True, due=None, '
        f"tags={ARGUMENTS['tags']}, text={TEXT!r}), time()]<|tool_call_end|>So.",
        "</s>",
    ),
    (
        "gemma",
        "<|channel>thought\nHm.\n<channel|>So.<|tool_call>call:note{code:~12~,count:-3,done:true,due:None,"
        f"tags:[{{a b:[1.5,~x~]}}],text:~{TEXT}~}}<tool_call|><|tool_call>call:time{{}}<tool_call|>".replace(
            "~", '<|"|>'
        ),
        "<|tool_response>",
    ),
    (
        "harmony",
        f"{ANALYSIS}<|channel|>commentary<|message|>So.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.note <|constrain|>json<|message|>{IN_ORDER}<|end|>"
        "<|start|>assistant to=functions.time<|channel|>commentary json<|message|>{}",
        "<|call|>",
    ),
    (
        "mistral",
        f"[THINK]Hm.[/THINK]So.[TOOL_CALLS]note[ARGS]{IN_ORDER}[TOOL_CALLS]time[CALL_ID]a1b2c3d4e[ARGS]{{}}",
        "</s>",
    ),
    (
        "phi",
        f'<think>Hm.</think>So.<|tool_call|>[{{"name": "note", "arguments": {IN_ORDER}}}, '
        '{"name": "time", "arguments": {}}]<|/tool_call|>',
        "<|end|>",
    ),
]
each_reply = pytest.mark.parametrize(("family", "script", "end"), REPLIES, ids=[each[0] for each in REPLIES])


def tools_of(parameters, **more):
    functions = {"name": "note", "parameters": parameters, **more}, {"name": "time"}
    return [{"type": "function", "function": function} for function in functions]


def model_of(family, folder, script="", source=None, start="", kind=llm.LanguageModel):
    sign, special = FAMILIES[family]
    source = template(sign, start) if source is None else f"{{# {sign} #}}{source}REPLY:"
    model, backend = scripted_model(kind, folder, source, special=special.split())
    backend.script = script
    return model, backend


def parts(stream):
    return "".join(stream), stream.reasoning, stream.tool_calls


@each_reply
def test_a_reply_is_parted_and_the_grammar_allows_it(tmp_path, family, script, end):
    model, _ = model_of(family, tmp_path, f"{script}{end}More.")
    stream = model.chat(HI, tools=tools_of(NOTE))
    assert parts(stream) == ("So.", "Hm.", CALLS) and stream.finish_reason == "stop"
    assert parts(model.chat(HI, tools=tools_of(NOTE), parallel_tool_calls=False))[2] == CALLS[:1]


def parsed(family, pieces, is_streamed=False):
    sign, special = FAMILIES[family]
    format, findings = reply_format([sign], special.split().__contains__), Findings()
    calling = Calling(format.calls, Tools(tools_of(NOTE), "auto", True), lambda _: None, is_streamed)
    parser = format.parser(findings, format.thought, calling)
    return "".join(map(parser.add, pieces)) + parser.flush(""), findings


@each_reply
def test_it_does_not_matter_where_the_text_is_cut(family, script, end):
    whole = parsed(family, [script])
    assert (whole[0], whole[1].reasoning, whole[1].tool_calls) == ("So.", "Hm.", CALLS)
    for pieces in [script, *([script[:at], script[at:]] for at in range(len(script)))]:
        content, findings = parsed(family, pieces)
        assert (content, findings.reasoning, findings.call_texts) == ("So.", "Hm.", whole[1].call_texts)


@each_reply
def test_a_call_that_is_cut_short_is_content_unless_it_was_streamed(family, script, end):
    [call, _] = parsed(family, [script])[1].call_texts
    cut = script[: script.index("é")]
    content, findings = parsed(family, [cut])
    assert content.endswith(cut[cut.index("note") :]) and not findings.tool_calls
    content, findings = parsed(family, [cut], is_streamed=True)
    [part] = findings.call_texts
    assert "note" not in content and call.arguments.startswith(part.arguments) and "It's" in part.arguments
    for at in range(len(script)):
        assert parsed(family, [script[:at]])[1].tool_calls in ([], CALLS[:1], CALLS)


SHORT = {"type": "string", "maxLength": 4}
VALUES = [
    {"enum": ["a", "ab", "it's", 1, None, [1, "x"], {"k": False}]},
    {"type": ["integer", "null"], "minimum": -20, "maximum": 300},
    {"type": "array", "items": SHORT, "minItems": 2, "maxItems": 3},
    {"type": "string", "pattern": r"^[A-Z]{2}/\d{3}$"},
    {"type": "string", "minLength": 2, "maxLength": 3},
    {"type": "array", "prefixItems": [{"type": "boolean"}, {"const": 2.5}], "items": False, "minItems": 1},
    {"$ref": "#/$defs/tree"},
    {"allOf": [{"$ref": "#/properties/v1"}], "description": "A number."},
]
VARIED = {
    "properties": {f"v{n}": each for n, each in enumerate(VALUES)},
    "required": ["v1", "v4"],
    "additionalProperties": False,
    "$defs": {"tree": {"properties": {"a": {"const": 1}, "ab": {"$ref": "#/$defs/tree"}}, "required": ["a"]}},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_random_likings_make_valid_calls(tmp_path, family):
    model, _ = model_of(family, tmp_path)
    keys = set()
    for seed in range(3):
        stream = model.chat(
            HI, tools=tools_of(VARIED, strict=True), tool_choice="note", temperature=1, seed=seed
        )
        content, _, [call] = parts(stream)
        jsonschema.validate(call.arguments, VARIED)
        keys |= call.arguments.keys()
        assert not content
    assert len(keys) > 4


@pytest.mark.parametrize("family", ["qwen", "lfm", "gemma"])
def test_what_a_notation_cannot_enforce_is_refused_if_strict(tmp_path, family):
    model, _ = model_of(family, tmp_path)
    loose = {"properties": {"a": {"type": "object", "minProperties": 1}}}
    model.chat(HI, tools=tools_of(loose)).close()
    for parameters, strict in [
        (loose, True),
        ({"properties": 5}, False),
        ({"properties": {"a": {"$ref": "#/none"}}}, False),
        ({"properties": {"a": {"$ref": "#/properties/a"}}}, False),
        ({"properties": {"a>=:": {}}}, False),
    ]:
        with pytest.raises(InputError, match="'note' cannot be enforced"):
            model.chat(HI, tools=tools_of(parameters, strict=strict))


@pytest.mark.parametrize(
    ("text", "value"), [("null", None), ("None", None), ("12", "12"), ('"a"', '"a"'), ("", "")]
)
def test_a_value_without_quotes_is_typed_by_the_schema(text, value):
    script = f"<tool_call>\n<function=note>\n<parameter=due>\n{text}\n</parameter>\n</function>"
    assert parsed("qwen", script)[1].tool_calls == [llm.ToolCall("note", {"due": value})]


@pytest.mark.parametrize(
    ("family", "start", "script"),
    [
        ("harmony", "", f"{ANALYSIS}<|channel|>final<|message|>Go to it.<|return|>More."),
        ("gemma", "", "<|channel>thought\nHm.<channel|>Go to it."),
        ("gemma", "<|channel>thought\n", "<|channel>thought\nHm.<channel|>Go to it."),
        ("mistral", "", "[THINK]Hm.[/THINK]Go to it."),
    ],
)
def test_a_plain_chat_leaves_out_a_thought_that_has_no_visible_markers(tmp_path, family, start, script):
    model, _ = model_of(family, tmp_path, script, start=start)
    assert parts(model.chat(HI)) == parts(model.chat(HI, tools=tools_of(NOTE))) == ("Go to it.", "Hm.", [])


def test_a_call_may_be_all_that_harmony_says_and_is_held_to_its_tool(tmp_path):
    model, _ = model_of(
        "harmony", tmp_path, ' to=functions.time<|channel|>commentary<|message|>{"a": 1}<|call|>'
    )
    assert parts(model.chat(HI, tools=tools_of(NOTE), parallel_tool_calls=False)) == ("", "", CALLS[1:])


@pytest.mark.parametrize(
    "start", ['{"name"', '{"type": "function", "name"', '{\n    "type": "function",\n    "name"']
)
def test_llama_may_begin_a_call_with_its_type_and_is_held_to_its_tool(tmp_path, start):
    model, backend = scripted_model(llm.LanguageModel, tmp_path, template('"parameters": '))
    backend.script = start + ': "time", "parameters": {"unknown": 1}}'
    assert parts(model.chat(HI, tools=tools_of(NOTE))) == ("", "", CALLS[1:])
    backend.script = '{"type": "other"}'
    assert parts(model.chat(HI, tools=tools_of(NOTE))) == (backend.script, "", [])


def test_qwen_may_call_without_closing_its_thought(tmp_path):
    model, _ = model_of(
        "qwen", tmp_path, "<think>Hm.\n<tool_call>\n<function=time>\n</function>\n</tool_call>"
    )
    assert parts(model.chat(HI, tools=tools_of(NOTE))) == ("", "Hm.", CALLS[1:])


def test_qwen_may_leave_out_the_opening_marker(tmp_path):
    model, backend = model_of("qwen", tmp_path, "So.\n<function=time>\n</function>\n</tool_call>")
    assert parts(model.chat(HI, tools=tools_of(NOTE))) == ("So.", "", CALLS[1:])
    backend.script = "So <function=other> it is."
    assert parts(model.chat(HI, tools=tools_of(NOTE))) == (backend.script, "", [])
    assert parsed("qwen", ["<function=time>", "\n</fun"])[0] == "<function=time>\n</fun"


def test_a_schema_applies_to_the_final_channel(tmp_path):
    model, _ = model_of("harmony", tmp_path, "<|channel|>final<|message|>[7]")
    assert parts(model.chat(HI, schema={"type": "array"})) == ("[7]", "", [])


HISTORY = [
    *HI,
    {
        "role": "assistant",
        "content": "So.",
        "reasoning_content": "Hm.",
        "tool_calls": [
            {"id": "1", "function": {"name": "note", "arguments": '{"text": "</s>", "done": true}'}},
            {"id": "2", "function": {"name": "time", "arguments": {}}},
        ],
    },
    {"role": "tool", "tool_call_id": "2", "content": "noon"},
    {"role": "tool", "tool_call_id": "1", "content": "ok"},
]
CONTENTS = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ m.tools }};{% endfor %}"


@pytest.mark.parametrize(
    ("family", "source", "prompt"),
    [
        (
            "qwen",
            "{{ tools is none }}{% for c in messages[1].tool_calls %}"
            "{{ [c.function.arguments.text] }}{% endfor %}",
            "False['</s>'][Undefined]",
        ),
        (
            "lfm",
            "{{ tools is none }}" + CONTENTS,
            'Falseuser:hi;assistant:So.<|tool_call_start|>[note(text="</s>", done=True), time()]'
            "<|tool_call_end|>;tool:noon;tool:ok;",
        ),
        (
            "phi",
            CONTENTS,
            "system:You are a helpful assistant with some tools."
            '[{"name": "note", "parameters": {}}, {"name": "time"}];'
            "user:hi;assistant:So.<|tool_call|>"
            '[{"name": "note", "arguments": {"text": "</s>", "done": true}}, '
            '{"name": "time", "arguments": {}}]<|/tool_call|>;tool:noon;tool:ok;',
        ),
        (
            "gemma",
            "{{ tools is none }}{{ messages | length }}{{ messages[1].tool_responses | tojson }}",
            'False2[{"name": "time", "response": "noon"}, {"name": "note", "response": "ok"}]',
        ),
        (
            "harmony",
            "{% for t in tools or [] %}{{ '/' + t.function.description }}{% endfor %}{% for m in messages %}"
            "{{ m.thinking }}{{ m.tool_calls[0].function.name if m.tool_calls }}"
            ":{{ m.content }};{% endfor %}",
            "//:hi;Hm.\n\nSo.note:;:ok;time:;:noon;",
        ),
    ],
)
def test_earlier_calls_take_the_form_that_the_template_needs(tmp_path, family, source, prompt):
    model, backend = model_of(family, tmp_path, source=source, kind=ServedModel)
    stream = model.chat(HISTORY, {"max_tokens": 1}, {"tools": tools_of({})})
    assert [*stream] == [] and backend.prompt == prompt
    pieces = re.split("(?<=<)(?=/s>)", f"{prompt}REPLY:")  # the end token's name stays text
    assert stream.prompt_tokens == sum(len(model.ids_of(piece)) for piece in pieces)


def prompt_of(folder, source, messages):
    model, backend = scripted_model(llm.LanguageModel, folder, f"{source}REPLY:")
    "".join(model.chat(messages, max_tokens=1))
    return backend.prompt


def showing(condition):
    return f"{{% for m in messages if {condition} %}}{{{{ m.content + ';' }}}}{{% endfor %}}"


@pytest.mark.parametrize(
    ("sign", "calls"),
    [
        ("<tool_call>", '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'),  # SmolLM3
        ("<|tool_call|>", '<|tool_call|>[{"name": "time", "arguments": {}}]'),  # Granite 3
    ],
)
def test_calls_are_written_for_a_template_that_has_only_content(tmp_path, sign, calls):
    calling = {"role": "assistant", "content": None, "tool_calls": HISTORY[1]["tool_calls"][1:]}
    prompt = prompt_of(tmp_path, f"{{# {sign} #}}{showing('true')}", [*HI, calling, HISTORY[2]])
    assert prompt == f"hi;{calls};noon;"


def test_mistral_gets_ids_of_nine_characters(tmp_path):
    source = "{# [TOOL_CALLS] #}{{ messages[1].tool_calls[1].id }} {{ messages[2].tool_call_id }}"
    assert re.fullmatch(r"(\w{9}) \1", prompt_of(tmp_path, source, HISTORY))


SYSTEMS = [{"role": "system", "content": text} for text in "ab"]


@pytest.mark.parametrize(
    ("source", "prompt"),
    [
        (showing("true"), "a;b;hi;"),
        (showing("m.role != 'system' or m is sameas messages[0]"), "a\n\nb;hi;"),
        ("{{ raise_exception('no') if messages[1].role == 'system' }}" + showing("true"), "a\n\nb;hi;"),
    ],
)
def test_system_messages_are_joined_for_a_template_that_takes_one(tmp_path, source, prompt):
    assert prompt_of(tmp_path, source, [*SYSTEMS, *HI]) == prompt


@pytest.mark.parametrize(
    ("messages", "named"),
    [([*HI, *SYSTEMS], "a system message"), (HISTORY[:2], "a call"), ([*HI, HISTORY[2]], "a tool's result")],
)
def test_a_message_that_the_template_would_drop_is_refused(tmp_path, messages, named):
    with pytest.raises(UnsupportedError, match=named):
        prompt_of(tmp_path, showing("m.role in ('user', 'assistant')"), messages)
