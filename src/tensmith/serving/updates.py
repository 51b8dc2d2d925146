"""What is new in a reply: found token by token, and joined for sending."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from tensmith.llm.logprobs import TokenLogprob
from tensmith.llm.replies.tools import CallText
from tensmith.llm.streams import Follower, Stream


class CallUpdate(NamedTuple):
    """More of a call's arguments. Only its first has the `name`."""

    number: int
    name: str | None
    arguments: str
    is_complete: bool


class Update(NamedTuple):
    """Of one of a request's choices. The last of each has the `ended` stream."""

    choice: int
    content: str
    reasoning: str
    calls: list[CallUpdate]
    logprobs: list[TokenLogprob]
    ended: Stream[str] | None


class Updates:
    def __init__(self, choice: int, stream: Stream[str]) -> None:
        self._choice, self._stream, self._follower = choice, stream, Follower(stream)
        self._thought, self._scored, self._calls = 0, 0, list[CallText]()  # what has been given

    def advance(self) -> Update | None:
        """Makes one token, which may bring nothing new."""
        try:
            content, ended = self._follower.advance() or "", None
        except StopIteration:
            content, ended = "", self._stream
        found = self._follower.findings
        reasoning, logprobs = found.reasoning[self._thought :], found.logprobs[self._scored :]
        self._thought, self._scored = len(found.reasoning), len(found.logprobs)
        calls = call_updates(found.call_texts, self._calls) if found.call_texts else []
        if content or reasoning or calls or logprobs or ended:
            return Update(self._choice, content, reasoning, calls, logprobs, ended)
        return None


def call_updates(calls: list[CallText], given: list[CallText]) -> list[CallUpdate]:
    """What `calls` have beyond those that were `given`, which are brought up to date."""
    updates, known = [], len(given)
    for number in range(max(known - 1, 0), len(calls)):
        call = calls[number]
        if number >= known:
            updates.append(CallUpdate(number, call.name, call.arguments, call.is_complete))
        elif call != given[number]:
            more = call.arguments[len(given[number].arguments) :]
            updates.append(CallUpdate(number, None, more, call.is_complete))
        given[number:] = [replace(call)]
    return updates


def joined(updates: Iterable[Update]) -> list[Update]:
    """As few as keep the order of reasoning, content and calls. A call's name comes alone."""
    runs: list[list[Update]] = []
    for update in updates:
        if runs and _continues(runs[-1][-1], update):
            runs[-1].append(update)
        else:
            runs.append([update])
    return [run[0] if len(run) == 1 else _join(run) for run in runs]


def _continues(last: Update, update: Update) -> bool:
    if last.ended or bool(last.reasoning) != bool(update.reasoning) or bool(last.calls) != bool(update.calls):
        return False
    return not (last.calls or last.reasoning) or not (
        last.content or update.content or any(call.name is not None for call in last.calls + update.calls)
    )


def _join(run: list[Update]) -> Update:
    choices, contents, thoughts, calls, logprobs, ends = zip(*run)
    if calls[0]:
        *before, first = calls[0]
        arguments = "".join(each[-1].arguments for each in calls)
        merged = [*before, CallUpdate(first.number, first.name, arguments, calls[-1][-1].is_complete)]
    else:
        merged = []
    scores = [score for each in logprobs for score in each]
    return Update(choices[0], "".join(contents), "".join(thoughts), merged, scores, ends[-1])
