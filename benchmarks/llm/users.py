"""Several users who decode at once: on Tensmith's threads, through its server, and in llama.cpp's batches."""

import itertools
import json
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines import Run
from benchmarks.llm.engines import Work

# A contestant is killed, so its server ends with the pipe between them.
_SERVER = """
import os, signal, sys, threading
from tensmith.cli import main
threading.Thread(target=lambda: (sys.stdin.read(), os.kill(os.getpid(), signal.SIGTERM)), daemon=True).start()
main()
"""


def _together(work: Work, count_tokens: Callable[[list[int]], int]) -> Run:
    pool, prompts = ThreadPoolExecutor(work.users), work.prompts()

    def run() -> None:
        if set(pool.map(count_tokens, itertools.islice(prompts, work.users))) != {work.new_tokens}:
            raise RuntimeError("Tensmith did less work than its rival")

    return run


def load_threads(checkpoint: Path, work: Work, **options: Any) -> Run:
    from tensmith import llm

    model = llm.load(checkpoint, **options)
    return _together(
        work, lambda ids: len([*model.generate_ids(ids, max_tokens=work.new_tokens, stop_at_eos=False)])
    )


def load_server(checkpoint: Path, work: Work, **options: Any) -> Run:
    """Replies are streamed. The clients run on the same cores."""
    command = [sys.executable, "-c", _SERVER, "serve", str(checkpoint), "--port=0"]
    command += [f"--{name}={value}" for name, value in options.items()]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    address = next(line for line in server.stderr if line.startswith("Serving")).split("/")[-2]
    settings = {"max_tokens": work.new_tokens, "temperature": 0, "ignore_eos": True, "stream": True}

    def count_tokens(ids: list[int]) -> int:
        assert server.poll() is None
        body = json.dumps({"prompt": ids, "stream_options": {"include_usage": True}, **settings})
        connection = HTTPConnection(address)
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        *_, usage, _ = connection.getresponse().read().split(b"data: ")
        connection.close()
        return json.loads(usage)["usage"]["completion_tokens"]

    return _together(work, count_tokens)


def load_llama_cpp(file: Path, work: Work, threads: int, flash_attention: bool) -> Run:
    """Each step is one batch, with a token for each user, as in its server."""
    import llama_cpp as c

    c.llama_backend_init()
    c._logger.set_verbose(False)
    model, settings = (
        c.llama_model_load_from_file(bytes(file), c.llama_model_default_params()),
        c.llama_context_default_params(),
    )
    settings.n_ctx, settings.n_seq_max, settings.no_perf = 256 * work.users, work.users, True
    settings.n_threads = settings.n_threads_batch = threads
    settings.flash_attn_type = (
        c.LLAMA_FLASH_ATTN_TYPE_ENABLED if flash_attention else c.LLAMA_FLASH_ATTN_TYPE_DISABLED
    )
    context, batch, prompts = (
        c.llama_init_from_model(model, settings),
        c.llama_batch_init(work.users, 0, 1),
        work.prompts(),
    )
    batch.n_tokens, shape = work.users, (work.users, c.llama_vocab_n_tokens(c.llama_model_get_vocab(model)))
    for user in range(work.users):
        batch.n_seq_id[user], batch.seq_id[user][0], batch.logits[user] = 1, user, True

    def run() -> None:
        c.llama_memory_clear(c.llama_get_memory(context), False)
        ids = [first for [first] in itertools.islice(prompts, work.users)]
        for position in range(work.new_tokens):
            for user, id in enumerate(ids):
                batch.token[user], batch.pos[user] = id, position
            if c.llama_decode(context, batch):
                raise RuntimeError("llama.cpp failed to decode")
            ids = np.ctypeslib.as_array(c.llama_get_logits(context), shape).argmax(1).tolist()

    return run
