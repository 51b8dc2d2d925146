"""Bad requests, and clients that misbehave."""

import json
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import openai
import pytest

from tensmith.serving import bodies
from tensmith.serving.bodies import MOST_BYTES, MOST_SCHEMA_BYTES
from tensmith.serving.sentences import Companions
from tests.llm import tiny_tokenizers as tiny
from tests.llm.scripted import CONTEXT
from tests.serving.servers import HI, eventually, metric, raw, running

JSON = {"Content-Type": "application/json"}
ENDLESS = HI | {"ignore_eos": True}
NONE = {"type": "function", "function": {"name": "none"}}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": value}}}


def called(arguments, **fields):
    call = {"function": {"name": "a", "arguments": arguments}} | fields
    return {"messages": [{"role": "assistant", "tool_calls": [call]}]}


def sent(client, body, route="chat/completions"):
    """A connection that has sent a request, and reads nothing."""
    connection, content = socket.create_connection(("127.0.0.1", client.base_url.port)), json.dumps(body)
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json"
    connection.sendall(f"{head}\r\nContent-Length: {len(content)}\r\n\r\n{content}".encode())
    return connection


def test_a_bad_field_is_named(client):
    for fields, status, name in [
        ({"model": "other"}, 404, "model"),
        ({"n": 129}, 400, "n"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"reasoning_effort": "high"}, 400, "reasoning_effort"),
        ({"top_logprobs": 2}, 400, "top_logprobs"),
        ({"logit_bias": {"a": 1}}, 400, "logit_bias"),
        ({"logit_bias": {"99999": 1}}, 400, "logit_bias"),
        ({"messages": []}, 400, "messages"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "messages[0].content[0].type",
        ),
        ({"messages": [{"role": "user", "content": "x" * CONTEXT}]}, 400, "context_length_exceeded"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"chat_template_kwargs": {"a": json.loads("[" * 70 + "]" * 70)}}, 400, "chat_template_kwargs"),
        (schema({"description": "x" * MOST_SCHEMA_BYTES}), 400, "response_format"),
        (schema({"$ref": "#/nowhere"}), 400, "schema"),
        ({"response_format": {"type": "json_object", "json_schema": {"schema": {}}}}, 400, "response_format"),
        (called('{"a":' * 700 + "1" + "}" * 700), 400, "nested"),
        ({"tools": [NONE], "tool_choice": NONE}, 400, "tool_choice"),
        ({"user": "x" * MOST_BYTES}, 413, "body"),
    ]:
        for stream in (False, True):
            answer = raw(client, "chat/completions", json=HI | fields | {"stream": stream})
            assert answer.status_code == status and name in " ".join(
                map(str, answer.json()["error"].values())
            )
    stateful = raw(client, "responses", json={"input": "a", "previous_response_id": "b"})
    assert stateful.json()["error"]["param"] == "previous_response_id"
    assert raw(client, "chat/completions", json=HI | {"reasoning_effort": None}).status_code == 200


def test_a_huge_prompt_is_refused_before_much_of_it_is_encoded(client):
    text = "a b " * (MOST_BYTES // 5)
    for route, body in [("completions", {"prompt": text}), ("responses", {"input": text})]:
        error = raw(client, route, json=body).json()["error"]
        counted = int(error["message"].removeprefix("the text has over ").split()[0])
        assert error["code"] == "context_length_exceeded" and CONTEXT < counted < len(text) / 50


def test_a_null_is_absent_at_any_depth_except_in_a_schema(client):
    assert raw(client, "responses", json={"input": "a", "text": {"verbosity": None}}).status_code == 200
    assert raw(client, "chat/completions", json=called("{}", id=None, type=None)).status_code == 200
    assert client.chat.completions.create(**HI | schema({"const": None})).choices[0].message.content == "null"


def test_a_body_that_is_no_json_object_is_refused(client):
    for content in (b"", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b'{"a": ' + b"[" * 100_000):
        assert raw(client, "completions", content=content, headers=JSON).status_code == 400
    assert raw(client, "nowhere", json={}).json()["error"]["message"] == "Not Found"


def test_a_web_page_cannot_drive_it(client):
    plain = raw(client, "chat/completions", content=json.dumps(HI), headers={"Content-Type": "text/plain"})
    assert plain.status_code == 415
    for host, status in [
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("pages.example", 403),
        ("localhost.example", 403),
    ]:
        assert raw(client, "models", "GET", headers={"Host": host}).status_code == status


def test_a_key_guards_all_but_health(scripted):
    with running(scripted[0], api_key="secret") as client:
        assert client.chat.completions.create(**HI).choices
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="secre").models.list()
        assert [raw(client, path, "GET").status_code for path in ("/metrics", "/health")] == [401, 200]


def test_a_full_queue_refuses_at_once_and_the_rest_are_answered(scripted):
    model, backend = scripted
    backend.may_run.clear()
    with running(model, parallel=1, queue=1) as client, ThreadPoolExecutor(2) as pool:
        try:
            answers = [pool.submit(client.chat.completions.create, **HI) for _ in range(2)]
            eventually(lambda: metric(client, "requests_waiting") == metric(client, "requests_running") == 1)
            with pytest.raises(openai.RateLimitError, match="queue"):
                client.chat.completions.create(**HI)
        finally:
            backend.may_run.set()
        assert [each.result().choices[0].message.content for each in answers] == ["Blue sky."] * 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_reply_or_loses_its_place(scripted, stream):
    model, backend = scripted
    backend.delay = 0.05
    with running(model, parallel=1) as client:
        with sent(client, ENDLESS | {"stream": stream}):
            eventually(lambda: metric(client, "requests_running"))
            with sent(client, ENDLESS | {"stream": stream}):
                eventually(lambda: metric(client, "requests_waiting"))
            eventually(lambda: not metric(client, "requests_waiting"))
        eventually(lambda: not metric(client, "requests_running"))
        assert metric(client, 'replies_total{finish_reason="cancelled"}') == 1


def test_a_client_that_leaves_stops_the_scoring_of_its_prompt(client, backend):
    backend.may_run.clear()
    backend.delay = 0.1
    with sent(client, {"prompt": [5] * 2000, "echo": True, "logprobs": 0}, "completions"):
        eventually(lambda: metric(client, "requests_running"))
    backend.may_run.set()
    eventually(lambda: not metric(client, "requests_running"))
    assert sum(map(sum, backend.steps)) < 2000 and not metric(client, 'cache_pages{state="held"}')


def test_a_client_that_leaves_has_no_more_of_its_inputs_embedded():
    may_run, runs = threading.Event(), []

    def embed(texts):
        runs.append(may_run.wait())
        return np.ones((len(texts), 1), np.float32)

    with running(SimpleNamespace(width=1, ids_of=list, embed=embed)) as client:
        try:
            with sent(client, {"input": [[5] * 500] * 40}, "embeddings"):
                eventually(lambda: metric(client, "requests_waiting"))
            eventually(lambda: not metric(client, "requests_waiting"))
        finally:
            may_run.set()
        assert raw(client, "embeddings", json={"input": [5]}).status_code == 200 and len(runs) == 2


@pytest.mark.parametrize(("kind", "most"), [("bert", 514), ("mpnet", 512)])
def test_an_input_may_use_only_the_positions_that_its_model_gives_tokens(tmp_path, kind, most):
    tiny.save(tiny.byte_level(), tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, "max_position_embeddings": 514}))
    assert Companions(str(tmp_path / "model.onnx")).most_tokens == most


def test_a_client_that_does_not_read_delays_nobody(scripted):
    verbose = {
        "stream": True,
        "logprobs": True,
        "top_logprobs": 20,
        "max_tokens": 600,
        "logit_bias": {"2": -100},
    }
    with running(scripted[0], parallel=1) as client, sent(client, HI | verbose):
        eventually(lambda: metric(client, "first_token_seconds_count"))
        assert client.chat.completions.create(**HI).choices[0].message.content == "Blue sky."


POST = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.mark.parametrize(
    ("start", "drip", "answer"),
    [
        (b"", b"", b""),
        (POST + b"A: ", b"a", b""),
        (HEALTH + POST + b"A: ", b"a", b"HTTP/1.1 200"),
        (POST + b"Content-Type: application/json\r\n\r\n", b" ", b"HTTP/1.1 408"),
        (POST + b"\r\n", b" ", b"HTTP/1.1 415"),
    ],
)
def test_a_client_that_never_finishes_is_dropped(client, monkeypatch, start, drip, answer):
    monkeypatch.setattr(bodies, "PATIENCE_SECONDS", 0.2)
    received = bytearray()
    with socket.create_connection(("127.0.0.1", client.base_url.port)) as slow:
        slow.sendall(start)

        def is_dropped():
            try:
                while select.select([slow], [], [], 0)[0]:
                    received.extend(data := slow.recv(4096))
                    if not data:
                        return True
                slow.sendall(drip)
            except ConnectionError:
                return True
            return False

        eventually(is_dropped)
    assert received[:12] == answer


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_may_take_longer_than_a_request(client, backend, monkeypatch, stream):
    monkeypatch.setattr(bodies, "PATIENCE_SECONDS", 0.5)
    backend.delay = 0.1
    assert "stop" in raw(client, "chat/completions", json=HI | {"stream": stream, "n": 2}).text


def test_a_failure_in_the_middle_of_a_stream_is_an_event(client, scripted):
    scripted[1].delay = 0.01
    stream = client.chat.completions.create(**HI, stream=True, logit_bias={"2": -100})
    scripted[0].close()
    with pytest.raises(openai.APIError, match="ClosedError"):
        list(stream)
