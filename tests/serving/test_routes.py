"""Each route for generation, through OpenAI's own client."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tensmith.serving.language import ServedModel
from tensmith.serving.updates import CallUpdate, Update, joined
from tests.llm.scripted import TOOLS, scripted_model
from tests.serving.servers import HI, metric, raw, running

CALLING = '<think>Hm.</think>Wait.<tool_call>{"name": "weather", "arguments": {"city": "Lima"}}</tool_call>'
FLAT_TOOLS = [{"type": "function", "strict": False, "parameters": None} | tool["function"] for tool in TOOLS]


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    by_sea: bool


def test_models_health_and_metrics(client):
    assert [model.id for model in client.models.list()] == [client.models.retrieve("m").id] == ["m"]
    assert raw(client, "/health", "GET").json() == {"status": "ok"}
    usage = client.chat.completions.create(**HI).usage
    assert metric(client, "generated_tokens_total") == usage.completion_tokens > 0
    assert metric(client, "first_token_seconds_count") == 1
    for use in (lambda: client.models.retrieve("x"), lambda: client.embeddings.create(model="m", input="a")):
        with pytest.raises(openai.NotFoundError):
            use()


def test_a_chat_is_the_same_whole_and_streamed(client, scripted):
    options = HI | {"n": 2, "logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    for answer in (whole, streamed):
        assert [(x.index, x.message.role, x.message.content, x.finish_reason) for x in answer.choices] == [
            (index, "assistant", "Blue sky.", "stop") for index in range(2)
        ]
        tokens = answer.choices[1].logprobs.content
        assert b"".join(bytes(each.bytes) for each in tokens) == b"Blue sky."
        assert all(
            len(each.top_logprobs) == 3 and each.top_logprobs[0].token == each.token for each in tokens
        )
        assert answer.usage.prompt_tokens == len(scripted[0].ids_of("user: hi</s>REPLY:"))
        assert answer.usage.completion_tokens == 2 * (len(tokens) + 1)
    assert streamed.usage.prompt_tokens_details.cached_tokens == streamed.usage.prompt_tokens - 1


def test_options_reach_the_model(client):
    def said(**options):
        return [
            (x.message.content, x.finish_reason)
            for x in client.chat.completions.create(**HI, **options).choices
        ]

    assert said(stop=["sky"]) == [("Blue ", "stop")]
    assert said(max_completion_tokens=1) == [("B", "length")]
    rambling = {"logit_bias": {"2": -100, "36": -100}, "max_tokens": 9, "n": 2, "seed": -1}
    first, second = said(**rambling)
    assert first != second and said(**rambling) == [first, second]


def test_a_tokens_name_in_a_message_stays_text(client, scripted):
    parts = [{"type": "text", "text": "a</s>"}, {"type": "text", "text": "b"}]
    answer = client.chat.completions.create(model="m", messages=[{"role": "developer", "content": parts}])
    assert scripted[1].prompt == "system: a</s>\nb</s>"
    assert (
        answer.usage.prompt_tokens == len(scripted[0].ids_of("system: a</s>\nb</s>REPLY:")) + len("</s>") - 1
    )


def test_the_effort_of_reasoning_reaches_a_template_that_reads_it(tmp_path):
    source = "{{ reasoning_effort }}/{{ enable_thinking }}REPLY:"
    model, backend = scripted_model(ServedModel, tmp_path, source)
    with model, running(model) as client:
        for effort, prompt in (("low", "low/"), ("none", "/False")):
            client.chat.completions.create(**HI, reasoning_effort=effort)
            assert backend.prompt == prompt
        client.responses.create(model="m", input="hi", reasoning={"effort": "high"})
        assert backend.prompt == "high/"


def test_a_chat_calls_a_tool_and_takes_its_result(client, backend):
    backend.script = CALLING
    [whole] = client.chat.completions.create(**HI, tools=TOOLS).choices
    with client.chat.completions.stream(**HI, tools=TOOLS) as stream:
        [streamed] = stream.get_final_completion().choices
    for choice in (whole, streamed):
        message, [call] = choice.message, choice.message.tool_calls
        assert (message.reasoning_content, message.content, choice.finish_reason) == (
            "Hm.",
            "Wait.",
            "tool_calls",
        )
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Lima"})
    result = {"role": "tool", "tool_call_id": call.id, "content": "rain"}
    client.chat.completions.create(model="m", messages=[*HI["messages"], whole.message, result], tools=TOOLS)
    assert "assistant: Hm.Wait." in backend.prompt and "'arguments': {'city': 'Lima'}" in backend.prompt
    assert backend.prompt.endswith("tool: rain</s>")


@pytest.mark.parametrize("limit", [1000, 70, 30])
def test_calls_come_in_parts_that_join_to_the_whole(client, backend, limit):
    backend.script = CALLING + 'And <tool_call>{"name": "time", "arguments": {}}</tool_call>'
    options = HI | {"tools": TOOLS, "max_tokens": limit}
    [whole] = client.chat.completions.create(**options).choices
    state, parts = ChatCompletionStreamState(), []
    for chunk in client.chat.completions.create(**options, stream=True):
        state.handle_chunk(chunk)
        parts += chunk.choices[0].delta.tool_calls or []
    [streamed] = state.current_completion_snapshot.choices

    def said(choice):
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
        return choice.message.content or "", calls, choice.finish_reason

    assert said(whole) == said(streamed)
    assert [part.index for part in parts if part.id] == [part.index for part in parts if part.function.name]

    options = {"model": "m", "input": "hi", "tools": FLAT_TOOLS, "max_output_tokens": limit}
    with client.responses.stream(**options) as stream:
        events = list(stream)
    last = events[-1].response.output
    snapshots = {x.item_id: x.snapshot for x in events if x.type == "response.function_call_arguments.delta"}
    for output in (last, client.responses.create(**options).output):
        calls = [item for item in output if item.type == "function_call"]
        assert [(call.name, call.arguments) for call in calls] == said(whole)[1]
        assert [call.status == "completed" for call in calls] == [x.arguments.endswith("}") for x in calls]
    assert all(snapshots.get(x.id, "") == x.arguments for x in last if x.type == "function_call")
    if limit == 1000:
        assert said(whole) == ("Wait.And", [("weather", '{"city": "Lima"}'), ("time", "{}")], "tool_calls")
        assert len(parts) > 6 and parts[0].function.arguments == ""
        assert [item.type for item in last] == ["reasoning", *["message", "function_call"] * 2]
    elif limit == 70:
        assert said(whole)[1:] == ([("weather", '{"city": "Lim')], "length")


def test_a_calls_name_comes_alone_however_late_it_is_sent():
    parts = [CallUpdate(0, "f", "", False), CallUpdate(0, None, "{", False), CallUpdate(0, None, "}", True)]
    sent = joined(Update(0, "", "", [part], [], None) for part in parts)
    assert [each.calls for each in sent] == [parts[:1], [CallUpdate(0, None, "{}", True)]]


def test_replies_that_share_chunks_keep_their_order(client, backend):
    backend.script = CALLING + 'And <tool_call>{"name": "time", "arguments": {}}</tool_call>'
    options = {"model": "m", "input": "hi", "tools": FLAT_TOOLS, "top_logprobs": 1}

    def items(_):
        with client.responses.stream(**options) as stream:
            output = stream.get_final_response().output
        return [(x.type, x.arguments if x.type == "function_call" else x.content[0].text) for x in output]

    with ThreadPoolExecutor(6) as pool:
        assert [*pool.map(items, range(6))] == [items(None)] * 6


def test_replies_follow_a_format(client):
    assert isinstance(
        client.chat.completions.parse(**HI, response_format=Trip).choices[0].message.parsed, Trip
    )
    assert isinstance(client.responses.parse(model="m", input="hi", text_format=Trip).output_parsed, Trip)
    answer = client.chat.completions.create(**HI, response_format={"type": "json_object"}, max_tokens=3)
    assert answer.choices[0].message.content.startswith("{")


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions_take_texts_or_ids(client, scripted):
    client._strict_response_validation = False  # its types forget that a chunk has no finish_reason yet
    prompts = ["aREPLY:", "bREPLY:Blue"]
    for prompt in (prompts, [*map(scripted[0].ids_of, prompts)]):
        answer = client.completions.create(model="m", prompt=prompt, n=2)
        assert [choice.text for choice in answer.choices] == ["Blue sky."] * 2 + [" sky."] * 2
        assert answer.usage.prompt_tokens == sum(len(scripted[0].ids_of(each)) for each in prompts)
    chunks = [
        x.choices[0] for x in client.completions.create(model="m", prompt="aREPLY:", echo=True, stream=True)
    ]
    assert "".join(each.text for each in chunks) == "aREPLY:Blue sky." and chunks[-1].finish_reason == "stop"


def test_an_echoed_prompt_is_scored(client, scripted):
    prompt = "the sea " * 150  # of several chunks
    ids = scripted[0].ids_of(prompt)
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 0}
    logprobs = raw(client, "completions", json=body).json()["choices"][0]["logprobs"]
    logits = scripted[0].engine.logits(ids).astype(np.float64)
    expected = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[np.arange(len(ids) - 1), ids[1:]]
    assert "".join(logprobs["tokens"]) == prompt and logprobs["token_logprobs"][0] is None
    np.testing.assert_allclose(logprobs["token_logprobs"][1:], expected, atol=1e-4)
    assert all(prompt.startswith(*pair) for pair in zip(logprobs["tokens"], logprobs["text_offset"]))


def test_a_response_is_the_same_whole_and_streamed(client, backend):
    backend.script = CALLING
    options = {"model": "m", "input": "hi", "instructions": "Be brief.", "tools": FLAT_TOOLS}
    whole = client.responses.create(**options)
    with client.responses.stream(**options) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == "Wait."
    for response in (whole, streamed):
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text, response.status) == (
            "Hm.",
            "Wait.",
            "completed",
        )
        assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Lima"})
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rain"}
    response = client.responses.create(
        model="m", input=[*HI["messages"], *whole.output, result], max_output_tokens=2
    )
    assert (
        backend.prompt.startswith("user: hi</s>assistant: Hm.Wait.[{")
        and backend.prompt.count("assistant") == 1
    )
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
