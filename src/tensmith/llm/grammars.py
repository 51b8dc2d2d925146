"""Holds generation to a grammar, which `llguidance` turns into a mask for each token."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tensmith.base.errors import InputError, UnsupportedError
from tensmith.llm.json_values import plain
from tensmith.llm.sampling import Chooser

if TYPE_CHECKING:
    from llguidance import LLMatcher
    from tokenizers import Tokenizer

# A model that may choose its white space can go on choosing it for ever.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: object, name: str, lenient: bool = False) -> str:
    """The body of a rule in Lark's syntax. If `lenient`, keywords that cannot be enforced are passed over."""
    if not isinstance(schema, Mapping):
        raise InputError(f"{name} must be a JSON schema, as a dict, not {schema!r:.60}")
    options = _LAYOUT | {"lenient": lenient, "coerce_one_of": lenient}
    return f"%json {json.dumps(plain(schema, name) | {'x-guidance': options})}"


class Grammars:
    """One vocabulary, prepared for matching."""

    def __init__(self, tokenizer: "Tokenizer", size: int, end_ids: Collection[int]) -> None:
        from llguidance import LLTokenizer

        size, ends = max(size, tokenizer.get_vocab_size()), sorted(id for id in end_ids if 0 <= id < size)
        try:
            self._tokenizer = LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=ends or None)
        except ValueError as error:
            raise UnsupportedError(f"this model's tokenizer cannot follow a schema: {error}") from None

    def matcher(self, grammar: str, name: str) -> "LLMatcher":
        from llguidance import LLMatcher

        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0)
        _require_no_error(matcher, name)
        return matcher

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.greedy_tokenize(text)


class Constrained:
    """Chooses freely, except from each `begin` until the grammar is complete."""

    def __init__(self, chooser: Chooser, grammars: Grammars, grammar: str, name: str) -> None:
        self._chooser, self._grammars, self._name = chooser, grammars, name
        self._start = grammars.matcher(grammar, name)
        self._matcher: Any = None

    @property
    def is_complete(self) -> bool:
        return self._matcher is not None and bool(self._matcher.is_stopped())

    def begin(self, written: str = "") -> None:
        """What is already `written` may have left the grammar, which then does not apply."""
        matcher, ids = self._start.deep_copy(), self._grammars.encode(written)
        self._matcher = matcher if matcher.try_consume_tokens(ids) == len(ids) else None

    def choose(self, logits: NDArray[np.float32], history: Sequence[int]) -> int:
        if self._matcher is None or self.is_complete:
            return self._chooser.choose(logits, history)
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        _require_no_error(self._matcher, self._name)
        allowed = np.unpackbits(mask, count=len(logits), bitorder="little").view(bool)
        id = self._chooser.choose(np.where(allowed, logits, -np.inf), history)
        self._matcher.consume_token(id)
        _require_no_error(self._matcher, self._name)
        return id


def _require_no_error(matcher: "LLMatcher", name: str) -> None:
    if matcher.is_error():  # such as a keyword that it lacks, or a limit on its work
        reason = matcher.get_error().partition("\n")[0]
        raise InputError(f"{name} cannot be enforced: {reason:.300}")
