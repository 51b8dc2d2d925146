"""A model that would like to say a given text, and otherwise has random likings. It needs no compile."""

import threading
import time
from types import SimpleNamespace

import numpy as np

from tensmith.llm.backends import InProcess
from tensmith.llm.engine import Engine
from tensmith.llm.text_format import TextFormat
from tests.llm import tiny_tokenizers as tiny

VOCABULARY, CONTEXT = 320, 3000
WEATHER = {
    "name": "weather",
    "parameters": {
        "type": "object",
        "properties": {"city": {"$ref": "#/$defs/city"}},
        "required": ["city"],
        "additionalProperties": False,
        "$defs": {"city": {"enum": ["Oslo", "Lima"]}},
    },
}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, {"name": "time"})]


def template(markers="<tool_call><think>", start=""):
    return (
        f"{{# {markers} #}}{{% if tools %}}{{{{ tools | tojson }}}}{{% endif %}}{{% for m in messages %}}"
        "{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}{{ m.tool_calls }}</s>{% endfor %}REPLY:"
        + start
    )


class Scripted(InProcess):
    def __init__(self, tokenizer):
        self._tokenizer, self.script, self.prompt, self.delay = tokenizer, "", "", 0
        self.may_run = threading.Event()
        self.may_run.set()

    def new_cache(self):
        return _Cache(self)

    def close(self):
        self.may_run.set()

    def logits(self, ids):
        self.may_run.wait()
        time.sleep(self.delay)
        self.prompt, _, said = self._tokenizer.decode(ids, skip_special_tokens=False).rpartition("REPLY:")
        rest = self.script.removeprefix(said) if self.script.startswith(said) else ""
        logits = np.random.default_rng(ids).standard_normal(VOCABULARY, np.float32)
        logits[self._tokenizer.encode(rest).ids[0] if rest else tiny.EOS] += 50
        return logits


class _Cache:
    def __init__(self, backend):
        self._backend, self._ids = backend, []

    def run(self, ids, past, positions, length):
        self._ids[past:] = ids
        ends = range(len(self._ids) - positions + 1, len(self._ids) + 1)
        return np.array([self._backend.logits(self._ids[:end]) for end in ends])

    def copy_from(self, other, count):
        self._ids = other._ids[:count]

    def close(self):
        pass


def scripted_model(kind, folder, chat_template=None):
    """Gives the model, and what holds its script."""
    tokenizer = tiny.byte_level()
    tokenizer.add_special_tokens(["[TOOL_CALLS]"])
    text = TextFormat(tiny.save(tokenizer, folder, chat_template=chat_template or template()))
    backend = Scripted(text.tokenizer)
    settings = SimpleNamespace(context_length=CONTEXT, vocabulary=VOCABULARY, longest_short=None)
    return kind(Engine(settings, backend), text, frozenset([tiny.EOS])), backend
