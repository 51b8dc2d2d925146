"""`load`, and the model that it returns."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from tensmith.base.errors import ModelError, TensmithError, UnsupportedError
from tensmith.base.resources import Closeable
from tensmith.llm.checkpoint import locate
from tensmith.llm.detokenizing import Detokenizer
from tensmith.llm.engine import Engine, open_engine
from tensmith.llm.options import CheckedOptions, Options, checked_options
from tensmith.llm.streams import IdReader, Item, Reader, Stream, TextReader
from tensmith.llm.text_format import TextFormat, end_ids

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from tensmith.distributed import Session


def load(
    source: str | os.PathLike[str],
    *,
    weights: str = "native",
    workers: "int | Session" = 1,
    threads: int | None = None,
    precision: str = "exact",
) -> "LanguageModel":
    """Compile a language model, or take it from the compile cache.

    Args:
        source: A name on the Hugging Face hub, or a folder with `config.json` and safetensors.
        weights: "native" keeps the stored type. "int8" and "int4" quantise by blocks.
        workers: How many processes share the model, or a session to share it over, which stays the caller's.
        threads: The most threads that each worker uses.
        precision: "exact" computes in float32; "bf16" lets products round their operands.
    """
    folder = locate(source)
    text: TextFormat | TensmithError
    try:
        text = TextFormat(folder)
    except (ModelError, UnsupportedError) as error:  # ids need no tokenizer, so this waits until text does
        text = type(error)(*error.args)
    ends = end_ids(folder)
    engine = open_engine(folder, weights=weights, workers=workers, threads=threads, precision=precision)
    return LanguageModel(engine, text, ends)


class LanguageModel(Closeable):
    """What `load` returns. Its streams may be interleaved, or read in different threads.

    `generate`, `chat` and `generate_ids` take these options:
        max_tokens: The most tokens to make. Default: 512. With None, until the context is full.
        temperature: 0 picks the likeliest token. Default: 0, or 1 if `top_k` or `top_p` sets a limit.
        top_k, top_p: Sample from that many of the likeliest tokens, or those that hold that probability.
        repetition_penalty: Above 1, makes every token of the prompt and the output less likely.
        seed: Makes sampling repeatable.
        stop, stop_ids: Strings and tokens that end the stream.
        stop_at_eos: Whether the model's own end tokens do. Default: True.
    """

    def __init__(self, engine: Engine, text: TextFormat | TensmithError, end_ids: frozenset[int]) -> None:
        self._engine, self._text_or_error, self._end_ids = engine, text, end_ids

    @property
    def tokenizer(self) -> "Tokenizer":
        """The checkpoint's `tokenizers.Tokenizer`."""
        return self._text().tokenizer

    @property
    def context_length(self) -> int:
        """The most tokens that the model can attend to."""
        return self._engine.context_length

    @property
    def weight_bytes(self) -> int:
        """How many bytes of weights decoding one token reads, over all workers."""
        return self._engine.weight_bytes

    def generate(self, prompt: str, **options: Unpack[Options]) -> Stream[str]:
        """Stream the text that continues `prompt`."""
        checked, ids = self._checked(options), self._text().encode(prompt)
        return self._stream(ids, checked, self._text_reader(ids, checked))

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        variables: Mapping[str, Any] | None = None,
        **options: Unpack[Options],
    ) -> Stream[str]:
        """Stream the assistant's reply. The chat template also gets `variables`, such as `tools`."""
        checked = self._checked(options)
        ids = self._text().encode_chat(messages, {} if variables is None else variables)
        # A reply is a text of its own, which starts with no space.
        return self._stream(ids, checked, self._text_reader([], checked))

    def generate_ids(self, token_ids: Sequence[int], **options: Unpack[Options]) -> Stream[int]:
        """Stream the ids that continue `token_ids`, up to and including the one that stops them."""
        checked, ids = self._checked(options), self._engine.checked_ids(token_ids)
        text = self._text_reader(ids, checked) if checked.stop_strings else None
        return self._stream(ids, checked, IdReader(text))

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """The scores of the token after each of `token_ids`, as `[tokens, vocabulary]`."""
        return self._engine.logits(token_ids)

    def close(self) -> None:
        """Free the caches, the weights and any workers that `load` started. Closing twice is harmless."""
        self._engine.close()

    def __enter__(self) -> Self:
        self._engine.require_open()
        return self

    def _text(self) -> TextFormat:
        if isinstance(error := self._text_or_error, TensmithError):
            raise type(error)(*error.args)  # a new one, since a traceback would keep its frames alive
        return error

    def _checked(self, options: Options) -> CheckedOptions:
        self._engine.require_open()
        return checked_options(options, self._end_ids, self._engine.vocabulary_size)

    def _text_reader(self, prompt: list[int], checked: CheckedOptions) -> TextReader:
        return TextReader(Detokenizer(self.tokenizer, prompt), checked.stop_strings)

    def _stream(self, ids: list[int], checked: CheckedOptions, reader: Reader[Item]) -> Stream[Item]:
        limit = self.context_length if checked.max_tokens is None else checked.max_tokens
        generation = self._engine.generate(ids, checked.sampler, limit, checked.stop_ids)
        return Stream(generation, len(ids), limit, checked.stop_ids, reader)
