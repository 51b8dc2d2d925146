"""The table of families, which are told apart by what their chat templates spell."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from tensmith.llm.replies import calls, histories
from tensmith.llm.replies.calls import CHANNEL, MESSAGE, CallSyntax, JsonCalls
from tensmith.llm.replies.parsers import END_MESSAGE, HarmonyParser, ReplyParser, Thought


@dataclass(frozen=True)
class ReplyFormat:
    calls: CallSyntax | None = None
    ends: tuple[str, ...] = ()  # the tokens that end a turn, which a configuration may not list
    rewrites: tuple[Callable[[dict[str, Any]], None], ...] = ()  # of a template's variables
    thought: Thought | None = None
    parser: type[ReplyParser] = ReplyParser
    before_answer: str = ""  # what a reply that does not think begins with
    before_call: str = ""  # and one that is a call, before the opening marker
    more_markers: tuple[str, ...] = ()

    @property
    def needs_parser(self) -> bool:
        """Whether the text without its special tokens would run reasoning and content together."""
        return self.parser is not ReplyParser or bool(self.thought and self.thought.is_hidden)

    def markers(self, with_calls: bool) -> list[str]:
        """The tokens that the parser must see."""
        names = [*self.more_markers]
        if self.thought:
            names += [self.thought.start, self.thought.closing]
        if self.calls and with_calls:
            names += [self.calls.opening, self.calls.closing, *self.calls.markers]
        return names

    def begun_thought(self, prompt: str) -> str:
        """The opening marker, if the prompt ends with it."""
        return self.thought.opening if self.thought and prompt.rstrip().endswith(self.thought.opening) else ""

    def past_thought(self, prompt: str) -> str:
        return prompt + self.thought.cut_short if self.thought and self.begun_thought(prompt) else prompt

    def adapt(self, variables: dict[str, Any]) -> None:
        for message in variables["messages"]:
            message.setdefault("content", "")  # which many templates read even beside calls
        for rewrite in self.rewrites:
            rewrite(variables)


_THOUGHTS = (
    Thought("<|channel>", "<channel|>", "<channel|>", is_hidden=True, label="thought"),  # Gemma 4
    Thought("[THINK]", "[/THINK]", "[/THINK]", is_hidden=True),  # Magistral, Ministral 3
    Thought("<think>", "</think>", "\n</think>\n\n"),
)
_HARMONY = ReplyFormat(
    calls.HarmonyCalls(" to"),
    ends=("<|call|>", "<|return|>"),
    rewrites=(histories.pair_calls_with_results,),
    parser=HarmonyParser,
    before_answer=f"{CHANNEL}final{MESSAGE}",
    before_call=f"{CHANNEL}commentary",
    more_markers=(CHANNEL, MESSAGE, END_MESSAGE),
)
_GEMMA = ReplyFormat(calls.GemmaCalls("<|tool_call>", "<tool_call|>"), ends=("<turn|>", "<|tool_response>"))
_PHI = ReplyFormat(
    JsonCalls("<|tool_call|>", "<|/tool_call|>", is_list=True),
    ends=("<|end|>",),
    rewrites=(histories.put_tools_in_system_message,),
)
_LFM = ReplyFormat(calls.PythonCalls("<|tool_call_start|>", "<|tool_call_end|>", is_list=True))

# The first whose sign is in a template applies.
_FORMATS = {
    CHANNEL: _HARMONY,  # gpt-oss
    "<|tool_call>": _GEMMA,
    "<|tool_call_start|>": _LFM,
    "<parameter=": ReplyFormat(calls.TagCalls("<tool_call>", "</tool_call>")),  # Qwen3.5, Qwen3-Coder
    "<function=": ReplyFormat(),  # Functionary and GLM have syntaxes of their own
    "<arg_key>": ReplyFormat(),
    "[ARGS]": ReplyFormat(calls.MistralCalls("[TOOL_CALLS]")),
    "<tool_call>": ReplyFormat(JsonCalls("<tool_call>", "</tool_call>")),  # Qwen, SmolLM3, Granite 4, Hermes
    "[TOOL_CALLS]": ReplyFormat(JsonCalls("[TOOL_CALLS]", is_list=True)),  # Mistral before Small 3.2
    "<|/tool|>": _PHI,
    "<|tool_call|>": ReplyFormat(JsonCalls("<|tool_call|>", is_list=True)),  # Granite 3
    '"parameters": ': ReplyFormat(JsonCalls("", key="parameters")),  # Llama 3
}


def reply_format(templates: Iterable[str], is_token: Callable[[str], bool]) -> ReplyFormat:
    text = "\0".join(templates)
    unspelled = _LFM if is_token("<|tool_call_start|>") else ReplyFormat()  # most of LFM2's show no call
    found = next((format for sign, format in _FORMATS.items() if sign in text), unspelled)
    rewrites = found.rewrites
    if isinstance(syntax := found.calls, JsonCalls | calls.PythonCalls) and "tool_calls" not in text:
        rewrites += (lambda variables: histories.write_calls_as_content(variables, syntax),)
    if syntax and syntax.opening == "[TOOL_CALLS]":
        rewrites += (histories.shorten_call_ids,)
    if found is _GEMMA and "tool_call_id" not in text:
        rewrites += (histories.put_results_beside_calls,)
    thought = next((each for each in _THOUGHTS if each.opening in text or each.closing in text), None)
    return replace(found, rewrites=rewrites, thought=thought)
