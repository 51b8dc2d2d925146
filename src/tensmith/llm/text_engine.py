"""Makes streams of prompts and chats. `LanguageModel` and the server are both built on it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from tensmith.base.errors import InputError, TensmithError, UnsupportedError
from tensmith.llm.detokenizing import Detokenizer
from tensmith.llm.engine import Engine
from tensmith.llm.extras import require_extra
from tensmith.llm.grammars import Constrained, Grammars, json_rule
from tensmith.llm.logprobs import Recording
from tensmith.llm.options import CheckedOptions, Options, checked_options
from tensmith.llm.readers import IdReader, Item, Reader, ReplyReader, TextReader, UntilComplete
from tensmith.llm.replies.formats import ReplyFormat, reply_format
from tensmith.llm.replies.parsers import Calling
from tensmith.llm.replies.tools import Findings, Tools
from tensmith.llm.sampling import Chooser
from tensmith.llm.streams import Stream
from tensmith.llm.text_format import TextFormat


class TextEngine:
    """If it `streams_parts`, reasoning is always kept apart, and a call that is cut short stays a call."""

    def __init__(
        self,
        engine: Engine,
        text: TextFormat | TensmithError,
        end_ids: frozenset[int],
        streams_parts: bool = False,
    ) -> None:
        self._engine, self._text_or_error, self._end_ids = engine, text, end_ids
        self._streams_parts = streams_parts

    @property
    def text(self) -> TextFormat:
        if isinstance(error := self._text_or_error, TensmithError):
            raise type(error)(*error.args)  # a new one, since a traceback would keep its frames alive
        return error

    @cached_property
    def turn_ends(self) -> frozenset[int]:
        """Without any token that only ends a part of a reply, whatever the configuration lists."""
        ends, within = (
            {id for id in map(self.text.tokenizer.token_to_id, names) if id is not None}
            for names in (self._format.ends, self._format.more_markers)
        )
        return (self._end_ids | self.text.turn_ends | ends) - within

    def generate(self, prompt: str, options: Options) -> Stream[str]:
        checked, ids = self._checked(options, self._end_ids), self.text.encode(prompt)
        return self._stream(ids, checked, self._text_reader(ids, checked))

    def text_after(self, ids: list[int], options: Options) -> Stream[str]:
        checked = self._checked(options, self._end_ids)
        return self._stream(ids, checked, self._text_reader(ids, checked))

    def generate_ids(self, token_ids: Sequence[int], options: Options) -> Stream[int]:
        checked, ids = self._checked(options, self._end_ids), self._engine.checked_ids(token_ids)
        text = self._text_reader(ids, checked) if checked.stop_strings else None
        return self._stream(ids, checked, IdReader(text))

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        options: Options,
        variables: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str = "auto",
        parallel_tool_calls: bool = True,
    ) -> Stream[str]:
        text, format, variables = self.text, self._format, {} if variables is None else variables
        checked, prompt = (
            self._checked(options, self.turn_ends),
            text.render_chat(messages, variables, format.adapt),
        )
        if tool_choice != "none" and (tools or tool_choice != "auto"):
            if not tools or checked.schema is not None:
                raise InputError(
                    "tools and a schema cannot be used together" if tools else "tool_choice needs tools"
                )
            offered = Tools(tools, tool_choice, parallel_tool_calls)
            without, prompt = prompt, text.render_chat(messages, {**variables, "tools": tools}, format.adapt)
            if prompt == without and "tools" not in variables:
                raise UnsupportedError(
                    "tools cannot be used, since this model's chat template does not show them"
                )
            return self._parted_reply(prompt, checked, offered)
        if checked.schema is not None:  # the reply must take its form from the first token
            prompt = format.past_thought(prompt) + format.before_answer
        elif format.needs_parser or (self._streams_parts and format.thought):
            return self._parted_reply(prompt, checked, None)
        # A reply is a text of its own, which starts with no space.
        return self._stream(text.encode_chat(prompt), checked, self._text_reader([], checked))

    @cached_property
    def _format(self) -> ReplyFormat:
        text = self.text
        return reply_format(
            text.templates.values(), lambda name: text.tokenizer.token_to_id(name) is not None
        )

    @cached_property
    def _grammars(self) -> Grammars:
        require_extra(("llguidance",))
        return Grammars(self.text.tokenizer, self._engine.vocabulary_size, self.turn_ends)

    def _checked(self, options: Options, end_ids: frozenset[int]) -> CheckedOptions:
        self._engine.require_open()
        checked = checked_options(options, end_ids, self._engine.vocabulary_size)
        biases = dict(checked.sampler.biases) | dict.fromkeys(self._engine.suppressed_ids, -math.inf)
        return replace(checked, sampler=replace(checked.sampler, biases=tuple(biases.items())))

    def _text_reader(
        self, prompt: list[int], checked: CheckedOptions, shown: Sequence[str] = ()
    ) -> TextReader:
        return TextReader(Detokenizer(self.text.tokenizer, prompt, shown), checked.stop_strings)

    def _parted_reply(self, prompt: str, checked: CheckedOptions, tools: Tools | None) -> Stream[str]:
        format, findings = self._format, Findings()
        thought, begun = format.thought, format.begun_thought(prompt)  # of the reply, by the prompt
        if tools and not format.calls:
            raise UnsupportedError(
                "tools cannot be used, since this model's form of a call is not one that is known"
            )
        if tools and format.calls and tools.is_required:
            thought, begun = None, format.before_call + format.calls.opening
            prompt = format.past_thought(prompt) + begun
        ids, calling, held = self.text.encode_chat(prompt), None, None
        if tools and format.calls:
            grammar = format.calls.grammar(self._grammars.rules(), tools)
            held = Constrained(_sampler(checked, ids), self._grammars, grammar, "the tools")
            calling = Calling(format.calls, tools, held.begin, self._streams_parts)
        parser = format.parser(findings, thought, calling)
        parser.add(begun)
        reader = ReplyReader(self._text_reader([], checked, format.markers(bool(tools))), parser)
        return self._stream(ids, checked, reader, findings, held)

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
        limit = self._engine.context_length if checked.max_tokens is None else checked.max_tokens
        generation = self._engine.generate(
            ids, chooser or sampler, limit, checked.stop_ids, chooser is not None
        )
        return Stream(generation, len(ids), limit, checked.stop_ids, reader, findings)


def _sampler(checked: CheckedOptions, prompt: list[int]) -> Chooser:
    return replace(checked.sampler, prompt_tokens=len(prompt))
