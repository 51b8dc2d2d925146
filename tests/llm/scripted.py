"""A model that would like to say a given text, and otherwise has random likings. It needs no compile."""

import threading
import time
from types import SimpleNamespace

import numpy as np

from tensmith.llm.backends import Backend
from tensmith.llm.engine import Engine
from tensmith.llm.stores import Budget, Store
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
    def __init__(self, tokenizer, budgets):
        self._stores, self._pages = [each.store for each in budgets], [{} for _ in budgets]
        self.steps = []
        self._tokenizer, self.script, self.prompt, self.delay = tokenizer, "", "", 0
        self.may_run = threading.Event()
        self.may_run.set()

    def weight_bytes(self):
        return 0

    def run(self, chunks):
        self.may_run.wait()
        time.sleep(self.delay)
        self.steps.append([len(chunk.ids) for chunk in chunks])
        rows = []
        for chunk in chunks:
            [ids] = {self._extend(*each, chunk) for each in zip(self._stores, self._pages, chunk.tables)}
            rows += [self.logits(list(ids[: end + 1])) for end in range(len(ids) - chunk.rows, len(ids))]
        return np.array(rows)

    @staticmethod
    def _extend(store, pages, table, chunk):
        """A page holds all the ids up to its latest. Those that a real kernel would read must agree."""
        ids = ()
        for number in range(store.first_needed(chunk.past), -(-chunk.past // PAGE)):
            held = pages[table[number]][: None if store.is_state else chunk.past]
            assert held[: len(ids)] == ids and len(held) == min(chunk.past, (number + 1) * PAGE)
            ids = held
        ids += tuple(chunk.ids)
        for number in range(chunk.past // PAGE, -(-len(ids) // PAGE)):
            pages[table[number]] = ids[: (number + 1) * PAGE]
        return ids

    def copy(self, sources, targets):
        for pages, source, target in zip(self._pages, sources, targets):
            pages[target] = pages[source]

    def close(self):
        self.may_run.set()

    def logits(self, ids):
        self.prompt, _, said = self._tokenizer.decode(ids, skip_special_tokens=False).rpartition("REPLY:")
        rest = self.script.removeprefix(said) if self.script.startswith(said) else ""
        logits = np.random.default_rng(ids).standard_normal(VOCABULARY, np.float32)
        logits[self._tokenizer.encode(rest).ids[0] if rest else tiny.EOS] += 50
        return logits


def scripted_model(kind, folder, chat_template=None, capacity=200, special=("[TOOL_CALLS]",), stores=None):
    """Gives the model, and what holds its script."""
    tokenizer = tiny.byte_level()
    tokenizer.add_special_tokens([*special])
    text = TextFormat(tiny.save(tokenizer, folder, chat_template=chat_template or template()))
    budgets = [Budget(store, capacity, capacity) for store in stores or [Store()]]
    backend = Scripted(text.tokenizer, budgets)
    settings = SimpleNamespace(context_length=CONTEXT, vocabulary=VOCABULARY, longest_short=None)
    return kind(Engine(settings, backend, budgets), text, frozenset([tiny.EOS])), backend
