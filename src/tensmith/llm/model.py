"""`load`, and the model that it returns."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from tensmith.base.errors import ModelError, TensmithError, UnsupportedError
from tensmith.base.resources import Closeable
from tensmith.llm.checkpoint import locate, locate_adapter
from tensmith.llm.engine import Engine, open_engine
from tensmith.llm.options import Options
from tensmith.llm.streams import Stream
from tensmith.llm.text_engine import TextEngine
from tensmith.llm.text_format import TextFormat, end_ids

if TYPE_CHECKING:
    from tokenizers import Tokenizer

    from tensmith.distributed import Session


def load(
    source: str | os.PathLike[str],
    *,
    adapter: str | os.PathLike[str] | None = None,
    weights: str = "native",
    workers: "int | Session" = 1,
    threads: int | None = None,
    precision: str = "exact",
    cache_mb: int | None = None,
    target: str = "host",
    device: str | None = None,
) -> "LanguageModel":
    """Compile a language model, or take it from the compile cache.

    Args:
        source: A name on the Hugging Face hub, a folder with `config.json` and safetensors, or a GGUF file,
            which may be `hf://OWNER/REPO/FILE.gguf`.
        adapter: A LoRA adapter's folder or name, which is merged into the weights.
        weights: "native" keeps the stored type. "int8" and "int4" quantise by blocks.
        workers: How many processes share the model, or a session to share it over, which stays the caller's.
        threads: The most threads that each worker uses.
        precision: "exact" computes in float32; "bf16" lets products round their operands.
        cache_mb: The most megabytes that all streams' keys and values take.
        target: "host", or "cuda" to keep the weights, the keys and the values on a GPU, and compute there.
        device: Which GPU. The default is "cuda:0".
    """
    folder = locate(source)
    text: TextFormat | TensmithError
    try:
        text = TextFormat(folder)
    except (ModelError, UnsupportedError) as error:  # ids need no tokenizer, so this waits until text does
        text = type(error)(*error.args)
    ends = end_ids(folder)
    engine = open_engine(
        folder,
        adapter=locate_adapter(adapter),
        weights=weights,
        workers=workers,
        threads=threads,
        precision=precision,
        cache_mb=cache_mb,
        target=target,
        device=device,
    )
    return LanguageModel(engine, text, ends)


class LanguageModel(Closeable):
    """What `load` returns. Its streams may be interleaved. Those read in different threads share steps.

    `generate`, `chat` and `generate_ids` take these options:
        max_tokens: The most tokens to make. Default: 512. With None, until the context is full.
        temperature: 0 picks the likeliest token. Default: 0, or 1 if one of the next three sets a limit.
        top_k, top_p: Sample from that many of the likeliest tokens, or those that hold that probability.
        min_p: Leaves out tokens that are less likely than this share of the likeliest.
        repetition_penalty: Above 1, makes every token of the prompt and the output less likely.
        presence_penalty, frequency_penalty: Lower the logits of the output's tokens, once or for each use.
        logit_bias: Maps ids to what is added to their logits.
        seed: Makes sampling repeatable.
        stop, stop_ids: Strings and tokens that end the stream.
        stop_at_eos: Whether the model's own end tokens do. Default: True.
        logprobs: Keeps each token's log probability, and those of this many of the likeliest.
        schema: A JSON schema that the text must follow.
    """

    def __init__(self, engine: Engine, text: TextFormat | TensmithError, end_ids: frozenset[int]) -> None:
        self._engine, self._texts = engine, TextEngine(engine, text, end_ids)

    @property
    def tokenizer(self) -> "Tokenizer":
        """The checkpoint's `tokenizers.Tokenizer`."""
        return self._texts.text.tokenizer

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
        return self._texts.generate(prompt, options)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        variables: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str = "auto",
        parallel_tool_calls: bool = True,
        **options: Unpack[Options],
    ) -> Stream[str]:
        """Stream the assistant's reply. The chat template also gets `variables`.

        With `tools`, the stream gives only the reply's content, and keeps its `reasoning` and `tool_calls`.
        `tool_choice` is "auto", "required", "none" or the name of a tool.
        """
        return self._texts.chat(messages, options, variables, tools, tool_choice, parallel_tool_calls)

    def generate_ids(self, token_ids: Sequence[int], **options: Unpack[Options]) -> Stream[int]:
        """Stream the ids that continue `token_ids`, up to and including the one that stops them."""
        return self._texts.generate_ids(token_ids, options)

    def logits(self, token_ids: Sequence[int]) -> NDArray[np.float32]:
        """The scores of the token after each of `token_ids`, as `[tokens, vocabulary]`."""
        return self._engine.logits(token_ids)

    def close(self) -> None:
        """Free the cache, the weights and any workers that `load` started. Closing twice is harmless."""
        self._engine.close()

    def __enter__(self) -> Self:
        self._engine.require_open()
        return self
