"""A WSGI service: POST a JSON list of texts to /embed, and get a unit vector for each."""

import json
from wsgiref.types import StartResponse, WSGIEnvironment

import numpy as np
from tokenizers import Tokenizer

import tensmith

# These bound the memory and the time that one request can take.
MAX_BODY_BYTES = 1 << 20
MAX_TEXTS = 64
MAX_TOKENS = 256

# Loaded once, before gunicorn forks.
model = tensmith.load("minilm.tsm")
tokenizer = Tokenizer.from_file("tokenizer.json")
tokenizer.enable_truncation(MAX_TOKENS)
tokenizer.enable_padding()  # to the longest text of each request


def embed(texts: list[str]) -> np.ndarray:
    encoded = tokenizer.encode_batch(texts)
    mask = np.array([each.attention_mask for each in encoded])
    feeds = {
        "input_ids": [each.ids for each in encoded],
        "attention_mask": mask,
        "token_type_ids": [each.type_ids for each in encoded],
    }
    [tokens] = model.run(feeds)
    sums = (tokens * mask[..., None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def answer(environ: WSGIEnvironment) -> tuple[str, object]:
    if (environ["REQUEST_METHOD"], environ["PATH_INFO"]) != ("POST", "/embed"):
        return "404 Not Found", {"error": "POST a JSON list of texts to /embed"}
    body = environ["wsgi.input"].read(MAX_BODY_BYTES + 1)
    if len(body) > MAX_BODY_BYTES:
        return "413 Content Too Large", {"error": f"the body may have {MAX_BODY_BYTES} bytes at most"}
    try:
        texts = json.loads(body)
    except (ValueError, RecursionError):
        texts = None
    if not (isinstance(texts, list) and 0 < len(texts) <= MAX_TEXTS and all(type(t) is str for t in texts)):
        return "400 Bad Request", {"error": f"the body must be a JSON list of 1 to {MAX_TEXTS} texts"}
    texts = [text.encode(errors="replace").decode() for text in texts]  # JSON allows lone surrogates
    return "200 OK", {"embeddings": embed(texts).tolist()}


def app(environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
    status, result = answer(environ)
    body = json.dumps(result).encode()
    start_response(status, [("Content-Type", "application/json"), ("Content-Length", str(len(body)))])
    return [body]
