"""A program's inputs: a batch of tokens from many sequences, and the caches that hold what came before."""

from functools import reduce
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensmith import lang
from tensmith.lang.expressions import Expr
from tensmith.llm.architectures.settings import Settings
from tensmith.llm.stores import CacheArray, stores_of
from tensmith.ops.delta_rule import apply_to_pages, delta_rule_on_pages
from tensmith.ops.paged_attention import attend_to_pages, merge_states, write_pages
from tensmith.ops.scatter import scatter_rows
from tensmith.runtime.pages import Tile

# `steps.py` makes these.
_TOKENS = {
    "ids": ("tokens",),
    "positions": ("tokens",),  # in their sequences
    "is_long": ("tokens",),  # as in `Chunk`
    "wanted": ("rows",),  # the tokens whose logits are
    # As `ops.paged_attention` takes them.
    "tiles": ("tiles", len(Tile)),
    "states": ("states", 0),
    "spans": ("edges",),
}
_KEYS = {"slots": ("tokens",), "pages": ("listed",)}
_STATES = {
    "sources": ("tokens",),  # the page that has the state before each, or -1 if it is its sequence's first
    "targets": ("tokens",),  # and the page that gets the state after it
    "starts": ("ends",),  # of each sequence's chunk, and the end of the last
    "offsets": ("tokens",),  # in their chunks
    "lasts": ("kept",),  # the tokens that end a page or a chunk
}


class Batch:
    def __init__(self, settings: Settings, arrays: list[CacheArray]) -> None:
        self._settings, shapes = settings, dict[str, Any](_TOKENS)
        for number, store in enumerate(stores_of(settings)):
            shapes |= _STATES if store.is_state else {f"{name}{number}": each for name, each in _KEYS.items()}
        self._inputs = {name: lang.var(name, shape, "int64") for name, shape in shapes.items()}
        self.ids, self.positions = self._inputs["ids"], self._inputs["positions"]
        self.is_long, self.wanted = self._inputs["is_long"], self._inputs["wanted"]
        self._stores = {each.layer: each.store for each in arrays}
        self._old = {
            (each.layer, each.role): lang.var(each.name, (f"capacity{each.store}", *each.shape), each.dtype)
            for each in arrays
        }
        self._new = dict(self._old)

    def function(self, logits: Expr) -> Expr:
        parameters = [*self._inputs.values(), *self._old.values()]
        return lang.function(parameters, (logits, *self._new.values()), name="decode")

    def keep(self, layer: int, k: Expr, v: Expr) -> None:
        cache, slots = self._old[layer, "keys"], self._inputs[f"slots{self._stores[layer]}"]
        new = lang.concatenate([k, v]).astype(cache.dtype)
        self._new[layer, "keys"] = lang.apply(write_pages, cache, new, slots)

    def attend(self, layer: int, q: Expr, sinks: NDArray[np.float32] | None) -> Expr:
        """From `[heads, tokens, width]` to `[tokens, heads * width]`."""
        settings, inputs, source = self._settings, self._inputs, self._settings.key_source(layer)
        where = inputs[f"pages{self._stores[source]}"], inputs["tiles"], inputs["states"]
        form = {"scale": settings.scales[layer], "window": settings.windows[layer], "cap": settings.score_cap}
        states = lang.apply(attend_to_pages, q, self._new[source, "keys"], *where, **form)
        extra = [] if sinks is None else [lang.const(sinks)]
        return lang.apply(merge_states, states, inputs["spans"], self.ids, *extra, width=q.shape[2])

    def convolve(self, layer: int, x: Expr, weights: NDArray[np.float32]) -> Expr:
        """Causally, along each sequence. `weights` is `[channels, taps]`, and a page has the last inputs."""
        old, offsets, past = self._old[layer, "inputs"], self._inputs["offsets"], weights.shape[1] - 1
        tokens, rows = lang.arange(x.shape[0]), old.reshape(old.shape[0] * past, x.shape[1])

        def tap(back: int, at: Expr) -> Expr:
            source, offset = self._inputs["sources"][at - offsets[at]], offsets[at]
            earlier = rows[lang.maximum(source, 0) * past + lang.minimum(past + offset - back, past - 1)]
            before = lang.where((source >= 0)[:, None], earlier, 0)
            return lang.where((offset >= back)[:, None], x[lang.maximum(at - back, 0)], before)

        lasts = self._inputs["lasts"]
        latest = lang.concatenate([tap(back, lasts) for back in reversed(range(past))], axis=1)
        self._new[layer, "inputs"] = lang.apply(
            lambda old, pages, new: scatter_rows(old, 1, pages, new, None),
            old,
            self._inputs["targets"][lasts],
            latest,
        )
        earlier = (tap(back, tokens) * weights[:, past - back] for back in range(1, past + 1))
        return reduce(add, earlier, x * weights[:, past])

    def delta_rule(self, layer: int, q: Expr, k: Expr, v: Expr, decays: Expr, rates: Expr) -> Expr:
        """As `ops.delta_rule` has it."""
        old, where = self._old[layer, "state"], (self._inputs["starts"], self._inputs["sources"])
        both = lang.apply(delta_rule_on_pages, old, q, k, v, decays, rates, *where)
        self._new[layer, "state"] = lang.apply(
            apply_to_pages, old, both, k, decays, *where, self._inputs["targets"]
        )
        return both[:, :, 0]
