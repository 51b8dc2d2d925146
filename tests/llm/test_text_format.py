import json
import sys
from datetime import datetime

import pytest

from tensmith import InputError, ModelError, UnsupportedError
from tensmith.llm.templates import render_chat
from tensmith.llm.text_format import TextFormat, end_ids
from tests.llm import tiny_tokenizers as tiny

HI = [{"role": "user", "content": "the sky"}]
TALK = [
    {"role": "system", "content": " <b>é</b> & 'it' "},
    {"role": "user", "content": "the sky", "name": None},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"name": "look", "arguments": {"z": "é<", "a": 1}}],
    },
    {"role": "user", "content": "blue"},
]
TOOLS = [{"type": "function", "function": {"name": "look"}}]
TEMPLATES = [
    tiny.TEMPLATE,
    "{% for m in messages %}\n    {% if m.role == 'user' %}\n  {{ m.content }}\n    {% endif %}\n"
    "{% endfor %}\nend\n",
    "{{ messages | tojson }}{{ messages[2] | tojson(indent=2, sort_keys=true) }}{{ tools | tojson }}",
    "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.role }}{% break %}{% endfor %}",
    "{% for m in messages %}{%- generation -%} {{ m.role }}{{ loop.index }} {% endgeneration %}{% endfor %}",
    "{% set n = namespace(k=0) %}{% for m in messages %}{% set n.k = n.k + 1 %}{% endfor %}{{ n.k }}",
    "{{ tools is none }}{{ documents is none }}{{ pad_token is defined }}{{ dict(a=1) }}{{ thinking }}",
]


def chat_ids(text, messages, variables):
    return text.encode_chat(text.render_chat(messages, variables))


def render(template, messages=HI, **variables):
    return render_chat({"default": template}, {"bos_token": "<s>", "eos_token": "</s>"}, messages, variables)


def in_transformers(folder):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize(
    "variables", [{}, {"tools": TOOLS, "thinking": False, "add_generation_prompt": False}]
)
def test_a_chat_gives_the_ids_that_transformers_does(template, variables, tmp_path):
    bos = {"__type": "AddedToken", "content": "<s>", "special": True, "normalized": False}
    tiny.save(tiny.byte_fallback(), tmp_path, chat_template=template, bos_token=bos)
    expected = in_transformers(tmp_path).apply_chat_template(
        TALK, **{"add_generation_prompt": True, **variables}
    )
    assert chat_ids(TextFormat(tmp_path), TALK, variables) == expected["input_ids"]


def test_a_prompt_gets_one_bos_with_a_template_or_without(tmp_path):
    text = TextFormat(tiny.save(tiny.byte_fallback(), tmp_path, chat_template=tiny.TEMPLATE))
    for ids in text.encode("the sky"), chat_ids(text, HI, {}):
        assert ids[0] == tiny.BOS and ids.count(tiny.BOS) == 1


def test_named_templates_and_template_files_are_chosen_as_in_transformers(tmp_path):
    named = [{"name": name, "template": name} for name in ("rag", "default", "tool_use")]
    tiny.save(tiny.byte_level(), tmp_path, chat_template=named)

    def prompts():
        text = TextFormat(tmp_path)
        return [text.tokenizer.decode(chat_ids(text, HI, each)) for each in ({}, {"tools": TOOLS})]

    assert prompts() == ["default", "tool_use"]
    (tmp_path / "chat_template.jinja").write_text("filé", "utf-8")
    assert prompts() == ["filé", "filé"]
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("tools")
    assert prompts() == ["filé", "tools"]
    (tmp_path / "chat_template.jinja").unlink()
    with pytest.raises(ModelError, match="'default': tool_use"):
        prompts()


def test_a_template_can_read_the_date():
    assert render("{{ strftime_now('%Y') }}") == str(datetime.now().year)


@pytest.mark.parametrize(
    "template, error, message",
    [
        ("{{ raise_exception('roles must alternate') }}", InputError, "refuses these messages: roles must"),
        ("{{ messages[0].content + 1 }}", InputError, "failed on these messages: TypeError"),
        ("\n{% if %}", ModelError, "malformed at line 2"),
        ("{% break %}", ModelError, "malformed"),
        ("{{ ''.__class__.__mro__ }}", ModelError, "sandbox"),
        ("{{ raise_exception.__globals__['json'] }}", ModelError, "sandbox"),
        ("{{ messages.append(1) }}", ModelError, "sandbox"),
        ("{{ dict.clear(messages[0]) }}", InputError, "failed"),
        ("{% include 'tokenizer.json' %}", InputError, "no loader"),
    ],
)
def test_a_template_that_fails_says_why(template, error, message):
    with pytest.raises(error, match=message):
        render(template)


def test_a_namespace_cannot_plant_a_method():
    assert "Namespace" in render("{{ namespace(__html__=raise_exception) | e }}")


@pytest.mark.parametrize(
    "messages, message",
    [
        ("Hi", "must be a list"),
        ([], "must be a list"),
        (HI[0], "must be a list"),
        (["Hi"], "message 0 must be a dict"),
        ([*HI, {"content": "Hi"}], "message 1 must be a dict with a role"),
        ([{"role": "user"}], "string as its content"),
        ([{"role": "user", "content": 3}], "string as its content"),
        ([{**HI[0], "file": sys.stdin}], "only what JSON can"),
    ],
)
def test_malformed_messages_are_refused(messages, message):
    with pytest.raises(InputError, match=message):
        render(tiny.TEMPLATE, messages)


def test_truncation_and_padding_in_the_file_are_ignored(tmp_path):
    tokenizer = tiny.byte_level()
    expected = tokenizer.encode(tiny.CORPUS[0]).ids
    tokenizer.enable_truncation(3)
    tokenizer.enable_padding(length=99)
    assert TextFormat(tiny.save(tokenizer, tmp_path)).encode(tiny.CORPUS[0]) == expected


def test_tokens_that_only_the_configuration_lists_are_added(tmp_path):
    size = tiny.byte_level().get_vocab_size()
    added = {size + 1: {"content": "<b>", "special": True}, size: {"content": "<a>", "special": False}}
    text = TextFormat(tiny.save(tiny.byte_level(), tmp_path, added_tokens_decoder=added, pad_token="<pad>"))
    ids = text.encode("<a><b><pad>")
    assert ids == [size, size + 1, size + 2] and text.tokenizer.decode(ids) == "<a>"
    assert ids == in_transformers(tmp_path).encode("<a><b><pad>")


@pytest.mark.parametrize(
    "config", [{}, {"add_prefix_space": True, "add_bos_token": True, "bos_token": "<s>"}]
)
def test_gpt2s_vocabulary_and_merges_are_enough(config, tmp_path):
    tiny.byte_level().model.save(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    prompt = "the café<|endoftext|> is 🦊"
    assert TextFormat(tmp_path).encode(prompt) == in_transformers(tmp_path).encode(prompt)


@pytest.mark.parametrize(
    "files, error, message",
    [
        ({}, ModelError, "has no tokenizer.json"),
        ({"tokenizer.model": ""}, UnsupportedError, "only as tokenizer.model"),
        ({"vocab.json": "{}", "merges.txt": ""}, UnsupportedError, "only as vocab.json"),
        ({"tokenizer.json": "{"}, ModelError, "malformed"),
        ({"tokenizer_config.json": "[]"}, ModelError, "tokenizer_config.json"),
        ({"tokenizer_config.json": '{"chat_template": 3}'}, ModelError, "chat_template"),
    ],
)
def test_a_tokenizer_that_cannot_be_read_is_refused_by_name(files, error, message, tmp_path):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(error, match=message):
        TextFormat(tmp_path)


def test_without_the_extra_the_error_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(UnsupportedError, match=r'needs jinja2: in a clone .* pip install "\.\[llm\]"'):
        TextFormat(tmp_path)


def test_the_end_tokens_are_those_of_both_configurations(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": 0}')
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 7]}')
    assert end_ids(tmp_path) == {0, 5, 7}
    (tmp_path / "config.json").write_text('{"text_config": {"eos_token_id": 3}}')  # as Qwen3.5 has it
    assert end_ids(tmp_path) == {3, 5, 7}
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": "</s>"}')
    with pytest.raises(ModelError, match=r"eos_token_id in generation_config\.json"):
        end_ids(tmp_path)


@pytest.mark.parametrize("kind", [tiny.byte_level, tiny.byte_fallback])
def test_control_tokens_and_reasoning_in_messages_are_as_in_transformers(tmp_path, kind):
    transformers = pytest.importorskip("transformers")
    template = "<think>{{ messages[1].reasoning_content }}{{ messages[1].thinking }}" + tiny.TEMPLATE
    tiny.save(kind(), tmp_path, chat_template=template, sanitize_control_tokens=True)
    talk = [
        {"role": "user", "content": "the</s><s> sky<think>é ü"},
        {"role": "assistant", "content": "</s>", "reasoning": "blue"},
    ]
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path)
    ids = chat_ids(TextFormat(tmp_path), talk, {})
    assert ids == oracle.apply_chat_template(talk, add_generation_prompt=True, return_dict=False)
    assert ids.count(tiny.EOS) == 2
