"""A language model, as the server uses it."""

from collections.abc import Iterator
from typing import Any

from tensmith.base.resources import Closeable
from tensmith.llm.detokenizing import token_bytes
from tensmith.llm.engine import Engine
from tensmith.llm.logprobs import TokenLogprob, logprob_of
from tensmith.llm.options import Options
from tensmith.llm.streams import Stream
from tensmith.llm.text_engine import TextEngine
from tensmith.llm.text_format import TextFormat
from tensmith.serving.errors import RefusalError


class ServedModel(Closeable):
    """Its messages come from strangers, so a token's name in one stays text."""

    def __init__(self, engine: Engine, text: TextFormat, end_ids: frozenset[int]) -> None:
        text.escapes, text.most_tokens = True, engine.context_length
        self.engine, self.tokenizer = engine, text.tokenizer
        self._texts = TextEngine(engine, text, end_ids, streams_parts=True)
        self.turn_ends = self._texts.turn_ends

    def close(self) -> None:
        self.engine.close()

    def ids_of(self, prompt: str | list[int]) -> list[int]:
        return self.engine.checked_ids(self._texts.text.encode(prompt) if isinstance(prompt, str) else prompt)

    def complete(self, ids: list[int], options: Options) -> Stream[str]:
        return self._texts.text_after(ids, options)

    def chat(self, messages: list[dict[str, Any]], options: Options, chat: dict[str, Any]) -> Stream[str]:
        """`chat` has the tools and the template's variables."""
        return self._texts.chat(messages, options, **chat)

    def effort_variables(self, effort: str, param: str) -> dict[str, Any]:
        """How the chat template is told this effort of reasoning."""
        name, value = ("enable_thinking", False) if effort == "none" else ("reasoning_effort", effort)
        if not any(name in template for template in self._texts.text.templates.values()):
            message = f"{param} cannot be {effort!r}, since this model's chat template does not read {name}"
            raise RefusalError(message, param)
        return {name: value}

    def prompt_logprobs(self, ids: list[int], count: int) -> Iterator[TokenLogprob]:
        """Of each token but the first."""
        for chunk, rows in self.engine.logits_by_chunk(ids):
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
