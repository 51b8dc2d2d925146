"""`load`, and the model that it returns."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from tensmith.base.errors import InputError, ModelError, TensmithError, UnsupportedError
from tensmith.base.resources import Closeable
from tensmith.llm.checkpoint import locate, locate_adapter
from tensmith.llm.detokenizing import Detokenizer
from tensmith.llm.engine import Engine, open_engine
from tensmith.llm.grammars import Constrained, Grammars, json_rule
from tensmith.llm.logprobs import Recording
from tensmith.llm.options import CheckedOptions, Options, checked_options
from tensmith.llm.readers import IdReader, Item, Reader, ReplyReader, TextReader, UntilComplete
from tensmith.llm.replies import END_THINK, THINK, Findings, ReplyParser
from tensmith.llm.sampling import Chooser
from tensmith.llm.streams import Stream
from tensmith.llm.text_format import TextFormat, end_ids, require_extra
from tensmith.llm.tool_calls import Tools, call_format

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
        source: A name on the Hugging Face hub, or a folder with `config.json` and safetensors.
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
        self._engine, self._text_or_error, self._end_ids = engine, text, end_ids
        self._always_parts_reasoning = False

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
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str = "auto",
        parallel_tool_calls: bool = True,
        **options: Unpack[Options],
    ) -> Stream[str]:
        """Stream the assistant's reply. The chat template also gets `variables`.

        With `tools`, the stream gives only the reply's content, and keeps its `reasoning` and `tool_calls`.
        `tool_choice` is "auto", "required", "none" or the name of a tool.
        """
        text, variables = self._text(), {} if variables is None else variables
        checked, prompt = self._checked(options, text.turn_ends), text.render_chat(messages, variables)
        if tool_choice != "none" and (tools or tool_choice != "auto"):
            without, prompt = prompt, text.render_chat(messages, {**variables, "tools": tools or None})
            if not tools or checked.schema is not None:
                raise InputError(
                    "tools and a schema cannot be used together" if tools else "tool_choice needs tools"
                )
            if prompt == without and "tools" not in variables:
                raise UnsupportedError(
                    "tools cannot be used, since this model's chat template does not show them"
                )
            offered = Tools(tools, tool_choice, call_format(text.templates.values()), parallel_tool_calls)
            return self._parted_reply(prompt, checked, offered)
        if checked.schema is None and self._always_parts_reasoning:
            return self._parted_reply(prompt, checked, None)
        ids = text.encode_chat(prompt if checked.schema is None else _past_reasoning(prompt))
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
        """Free the cache, the weights and any workers that `load` started. Closing twice is harmless."""
        self._engine.close()

    def __enter__(self) -> Self:
        self._engine.require_open()
        return self

    def _text(self) -> TextFormat:
        if isinstance(error := self._text_or_error, TensmithError):
            raise type(error)(*error.args)  # a new one, since a traceback would keep its frames alive
        return error

    @cached_property
    def _grammars(self) -> Grammars:
        require_extra(("llguidance",))
        return Grammars(self.tokenizer, self._engine.vocabulary_size, self._end_ids | self._text().turn_ends)

    def _checked(self, options: Options, more_ends: frozenset[int] = frozenset()) -> CheckedOptions:
        self._engine.require_open()
        return checked_options(options, self._end_ids | more_ends, self._engine.vocabulary_size)

    def _text_reader(
        self, prompt: list[int], checked: CheckedOptions, shown: Sequence[str] = ()
    ) -> TextReader:
        return TextReader(Detokenizer(self.tokenizer, prompt, shown), checked.stop_strings)

    def _parted_reply(self, prompt: str, checked: CheckedOptions, tools: Tools | None) -> Stream[str]:
        text, findings = self._text(), Findings()
        begun = THINK if prompt.rstrip().endswith(THINK) else ""  # of the reply, by the prompt
        if tools and tools.is_required:
            prompt, begun = _past_reasoning(prompt) + tools.format.opening, tools.format.opening
        ids = text.encode_chat(prompt)
        sampler = _sampler(checked, ids)
        calls = Constrained(sampler, self._grammars, tools.grammar(), "the tools") if tools else None
        thinks = any(THINK in each for each in text.templates.values()) and not (tools and tools.is_required)
        parser = ReplyParser(findings, thinks, tools, calls.begin if calls else None)
        parser.add(begun)
        markers = [THINK, END_THINK, *([tools.format.opening, tools.format.closing] if tools else [])]
        return self._stream(
            ids, checked, ReplyReader(self._text_reader([], checked, markers), parser), findings, calls
        )

    def _stream(
        self,
        ids: list[int],
        checked: CheckedOptions,
        reader: Reader[Item],
        findings: Findings | None = None,
        chooser: Chooser | None = None,
    ) -> Stream[Item]:
        sampler, findings = _sampler(checked, ids), findings or Findings()
        if checked.schema is not None:
            grammar = f"start: {json_rule(checked.schema, 'the schema')}"
            chooser = constrained = Constrained(sampler, self._grammars, grammar, "the schema")
            constrained.begin()
            reader = UntilComplete(reader, constrained)
        if checked.logprobs is not None:
            chooser = Recording(chooser or sampler, checked.logprobs, findings.logprobs)
        limit = self.context_length if checked.max_tokens is None else checked.max_tokens
        generation = self._engine.generate(
            ids, chooser or sampler, limit, checked.stop_ids, chooser is not None
        )
        return Stream(generation, len(ids), limit, checked.stop_ids, reader, findings)


def _sampler(checked: CheckedOptions, prompt: list[int]) -> Chooser:
    return replace(checked.sampler, prompt_tokens=len(prompt))


def _past_reasoning(prompt: str) -> str:
    """For a reply that must take its form from the first token, where the template has begun a thought."""
    return f"{prompt}\n{END_THINK}\n\n" if prompt.rstrip().endswith(THINK) else prompt
