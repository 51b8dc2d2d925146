"""A model that would like to say a given text, and otherwise has random likings. It needs no compile."""

import threading
import time
from types import SimpleNamespace

import numpy as np

from tensmith.llm.backends import Backend
from tensmith.llm.engine import Engine
from tensmith.llm.text_format import TextFormat
from tensmith.runtime.pages import PAGE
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


class Scripted(Backend):
    def __init__(self, tokenizer, capacity):
        self._pages, self.steps = np.zeros((capacity, PAGE), int), []
        self._tokenizer, self.script, self.prompt, self.delay = tokenizer, "", "", 0
        self.may_run = threading.Event()
        self.may_run.set()

    def weight_bytes(self):
        return 0

    def run(self, chunks):
        """Its pages hold the ids themselves."""
        self.may_run.wait()
        time.sleep(self.delay)
        self.steps.append([len(chunk.ids) for chunk in chunks])
        rows = []
        for chunk in chunks:
            places = np.arange(chunk.past + len(chunk.ids))
            slots = np.array(chunk.pages)[places // PAGE], places % PAGE
            self._pages[slots[0][chunk.past :], slots[1][chunk.past :]] = chunk.ids
            ids = self._pages[slots].tolist()
            rows += [self.logits(ids[: end + 1]) for end in places[len(ids) - chunk.rows :]]
        return np.array(rows)

    def copy(self, source, target):
        self._pages[target] = self._pages[source]

    def close(self):
        self.may_run.set()

    def logits(self, ids):
        self.prompt, _, said = self._tokenizer.decode(ids, skip_special_tokens=False).rpartition("REPLY:")
        rest = self.script.removeprefix(said) if self.script.startswith(said) else ""
        logits = np.random.default_rng(ids).standard_normal(VOCABULARY, np.float32)
        logits[self._tokenizer.encode(rest).ids[0] if rest else tiny.EOS] += 50
        return logits


def scripted_model(kind, folder, chat_template=None, capacity=200, special=("[TOOL_CALLS]",)):
    """Gives the model, and what holds its script."""
    tokenizer = tiny.byte_level()
    tokenizer.add_special_tokens([*special])
    text = TextFormat(tiny.save(tokenizer, folder, chat_template=chat_template or template()))
    backend = Scripted(text.tokenizer, capacity)
    settings = SimpleNamespace(context_length=CONTEXT, vocabulary=VOCABULARY, longest_short=None)
    return kind(Engine(settings, backend, capacity, capacity), text, frozenset([tiny.EOS])), backend
