"""A language model, with what the server needs beyond its public methods."""

from collections.abc import Iterator
from typing import Any

from tensmith.llm.detokenizing import token_bytes
from tensmith.llm.engine import Engine
from tensmith.llm.logprobs import TokenLogprob, logprob_of
from tensmith.llm.model import LanguageModel
from tensmith.llm.options import Options
from tensmith.llm.streams import Stream
from tensmith.llm.text_format import TextFormat


class ServedModel(LanguageModel):
    """Its messages come from strangers, so a token's name in one stays text."""

    def __init__(self, engine: Engine, text: TextFormat, end_ids: frozenset[int]) -> None:
        super().__init__(engine, text, end_ids)
        text.escapes = self._always_parts_reasoning = True
        text.most_tokens = engine.context_length
        self.turn_ends = end_ids | text.turn_ends

    def ids_of(self, prompt: str | list[int]) -> list[int]:
        return self._engine.checked_ids(self._text().encode(prompt) if isinstance(prompt, str) else prompt)

    def complete(self, ids: list[int], options: Options) -> Stream[str]:
        checked = self._checked(options)
        return self._stream(ids, checked, self._text_reader(ids, checked))

    def prompt_logprobs(self, ids: list[int], count: int) -> Iterator[TokenLogprob]:
        """Of each token but the first."""
        for chunk, rows in self._engine.logits_by_chunk(ids):
            yield from (logprob_of(id, row, count) for id, row in zip(ids[chunk.start + 1 :], rows))

    def spelling(self, id: int) -> str:
        return token_bytes(self.tokenizer, id).decode(errors="backslashreplace")

    def described(self, record: TokenLogprob) -> dict[str, Any]:
        """As a chat's `logprobs` has it."""

        def one(id: int, logprob: float) -> dict[str, Any]:
            return {
                "token": self.spelling(id),
                "logprob": logprob,
                "bytes": [*token_bytes(self.tokenizer, id)],
            }

        return one(record.id, record.logprob) | {"top_logprobs": [one(*each) for each in record.top.items()]}
