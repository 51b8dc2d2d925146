"""Keeps the name of a control token as text, where a message has it and not the template.

Each such name is fenced before the template is rendered, and what is fenced is encoded with no added tokens.
"""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tensmith.base.errors import InputError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

FENCE = "\ufdd0"  # a noncharacter, which Unicode keeps for such uses


class ControlTokens:
    """The special tokens, and the added ones that are `listed`, or else that the `templates` spell."""

    def __init__(
        self, tokenizer: "Tokenizer", templates: Iterable[str], listed: Iterable[str] | None
    ) -> None:
        self._tokenizer, spelled = tokenizer, "\0".join(templates) if listed is None else set(listed)
        names = [
            token.content
            for token in tokenizer.get_added_tokens_decoder().values()
            if token.special or (token.content in spelled and not token.content.isspace())
        ]
        self._names = "|".join(map(re.escape, sorted(names, key=len, reverse=True))) or "(?!)"

    def fenced(self, value: Any) -> Any:
        """Of a value in JSON's types."""
        if isinstance(value, str):
            return re.sub(self._names, rf"{FENCE}\g<0>{FENCE}", value.replace(FENCE, ""))
        if isinstance(value, dict):
            return {self.fenced(key): self.fenced(each) for key, each in value.items()}
        return [*map(self.fenced, value)] if isinstance(value, list) else value

    def encode(self, prompt: str) -> list[int]:
        """A template may cut a message, and so part a name from one of its fences. Or it may escape them."""
        fence = rf"(?:{FENCE}|\\u{ord(FENCE):x})"
        first, *others = re.split(rf"{fence}({self._names}){fence}|{FENCE}", prompt)
        ids = self._with_added_tokens(first)
        for name, text in zip(others[::2], others[1::2]):
            spelling = self._midway(name, as_text=True) if name else []
            if name and self._tokenizer.token_to_id(name) in spelling:
                raise InputError(f"a message holds {name!r}, which this tokenizer cannot spell as plain text")
            ids += spelling + self._midway(text, as_text=False)
        return ids

    def _midway(self, text: str, as_text: bool) -> list[int]:
        """Some tokenizers put a space before a text. A line break takes that, and is then dropped."""
        encode = self._without_added_tokens if as_text else self._with_added_tokens
        start, whole = self._with_added_tokens("\n"), encode(f"\n{text}")
        return whole[len(start) :] if whole[: len(start)] == start else encode(text)

    def _with_added_tokens(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _without_added_tokens(self, text: str) -> list[int]:
        from tokenizers import Tokenizer

        bare = Tokenizer(self._tokenizer.model)
        bare.normalizer, bare.pre_tokenizer = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        return list(bare.encode(text).ids)
