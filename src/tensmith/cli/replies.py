"""Prints a language model's replies: their text on stdout as it comes, and their speed on stderr."""

import json
import re
import sys

import click

from tensmith.base.text import printable
from tensmith.llm.streams import Stream

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # all but tab and newline
_FACTS = (
    "finish_reason",
    "prompt_tokens",
    "cached_tokens",
    "generated_tokens",
    "prompt_seconds",
    "decode_seconds",
    "tokens_per_second",
)
_ENDINGS = {"length": "; stopped by --max-tokens or a full context", "cancelled": "; interrupted"}


class Printer:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        """The latest reply, as far as it went."""
        return "".join(self._pieces)

    def show(self, stream: Stream[str]) -> None:
        self._pieces = []
        try:
            with stream:
                for piece in stream:
                    self._pieces.append(piece)
                    if not self._as_json:
                        _write(piece)
        except KeyboardInterrupt:
            self._finish(stream)
            raise
        self._finish(stream)

    def _finish(self, stream: Stream[str]) -> None:
        if self._as_json:  # on one line, so that a chat gives JSON Lines
            click.echo(json.dumps({"text": self.text} | {name: getattr(stream, name) for name in _FACTS}))
        elif not self.text.endswith("\n"):
            _write("\n")
        click.echo(_speeds(stream), err=True)


def _write(text: str) -> None:
    if sys.stdout is None:  # the command was started with it closed
        return
    if sys.stdout.isatty():  # a terminal must not obey what a model writes
        text = _CONTROLS.sub(lambda match: printable(match[0]), text)
    encoding = sys.stdout.encoding or "utf-8"
    sys.stdout.write(text.encode(encoding, "replace").decode(encoding))
    sys.stdout.flush()


def _speeds(stream: Stream[str]) -> str:
    prompt = f"prompt: {stream.prompt_tokens} tokens"
    if stream.cached_tokens:
        prompt += f" ({stream.cached_tokens} cached)"
    if stream.prompt_seconds:
        prompt += f", {(stream.prompt_tokens - stream.cached_tokens) / stream.prompt_seconds:.1f} tokens/s"
    reply = f"reply: {stream.generated_tokens} tokens"
    if stream.tokens_per_second:
        reply += f", {stream.tokens_per_second:.1f} tokens/s"
    return f"{prompt}; {reply}{_ENDINGS.get(stream.finish_reason or '', '')}"
