"""Servers on loopback, and OpenAI's own client for them."""

import threading
import time
from contextlib import contextmanager

import openai

from tensmith.serving.app import bound_socket, open_server

HI = {"model": "m", "messages": [{"role": "user", "content": "hi"}]}


def client_of(url, api_key="none"):
    """It checks each answer against OpenAI's schema."""
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(
        base_url=url, api_key=api_key, max_retries=0, http_client=direct, _strict_response_validation=True
    )


@contextmanager
def running(model, api_key=None, parallel=2, queue=8):
    options = {"host": "127.0.0.1", "api_key": api_key, "parallel": parallel, "queue": queue}
    with bound_socket("127.0.0.1", 0) as listener, open_server(model, "m", **options) as server:
        listener.listen()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            with client_of(url, api_key or "none") as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def raw(client, path, method="POST", **options):
    return client._client.request(method, client.base_url.join(path), **options)


def metric(client, name):
    lines = raw(client, "/metrics", "GET").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"tensmith_{name} "))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
