"""Holds generation to a grammar, which `llguidance` turns into a mask for each token."""

import itertools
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


def literal(text: str) -> str:
    return json.dumps(text)


def is_regex(terminal: str) -> bool:
    """Whether it has only what `llguidance` can match, which leaves out any lookaround."""
    return not _error_in(f"start: {terminal}")


def require_valid(grammar: str, name: str) -> None:
    if error := _error_in(grammar):
        raise _not_enforced(name, error)


class Rules:
    """Collects a grammar in Lark's syntax. `special` has the tokens that no text in a grammar matches."""

    def __init__(self, special: Mapping[str, int]) -> None:
        self._special, self._numbers = special, itertools.count()
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}

    def marker(self, name: str) -> str:
        return f"<[{self._special[name]}]>" if name in self._special else literal(name)

    def new_name(self, prefix: str = "rule") -> str:
        return f"{prefix}{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")

    def add(self, body: str, prefix: str = "rule") -> str:
        """Gives its name."""
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.new_name(prefix)
            self.define(self._names[prefix, body], body)
        return self._names[prefix, body]

    def add_terminal(self, body: str) -> str:
        return self.add(body, "TERMINAL")

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])


class Grammars:
    """One vocabulary, prepared for matching."""

    def __init__(self, tokenizer: "Tokenizer", size: int, end_ids: Collection[int]) -> None:
        from llguidance import LLTokenizer

        size, ends = max(size, tokenizer.get_vocab_size()), sorted(id for id in end_ids if 0 <= id < size)
        try:
            self._tokenizer = LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=ends or None)
        except ValueError as error:
            raise UnsupportedError(f"this model's tokenizer cannot follow a schema: {error}") from None
        added = tokenizer.get_added_tokens_decoder().items()
        self._special = {token.content: id for id, token in added if self._tokenizer.is_special_token(id)}

    def rules(self) -> Rules:
        return Rules(self._special)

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
        raise _not_enforced(name, matcher.get_error())


def _error_in(grammar: str) -> str:
    from llguidance import LLMatcher

    return LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(grammar))


def _not_enforced(name: str, error: str) -> InputError:
    reason = error.partition("\n")[0]
    return InputError(f"{name} cannot be enforced: {reason:.300}")
