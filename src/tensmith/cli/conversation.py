"""Holds a chat with whoever types, or with the lines of stdin."""

import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

import click

from tensmith.base.errors import InputError
from tensmith.base.text import printable
from tensmith.cli.replies import Printer
from tensmith.llm.extras import require_extra
from tensmith.llm.model import LanguageModel
from tensmith.llm.options import Options

if TYPE_CHECKING:
    from prompt_toolkit import PromptSession

_HELP = """\
/clear   forget the conversation
/exit    end the chat, as Ctrl-D does
/help    show this
Ctrl-C stops a reply. The arrow keys bring back earlier messages, and pasted lines make one message."""


def is_typed() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def converse(
    model: LanguageModel,
    opening: list[dict[str, str]],
    first: str | None,
    settings: Options,
    printer: Printer,
) -> None:
    lines = _plain_lines()
    if is_typed():
        click.echo("Ctrl-C stops a reply, Ctrl-D ends the chat, and /help says more.", err=True)
    if is_typed() and sys.stderr.isatty():
        require_extra(("prompt_toolkit",))
        from prompt_toolkit import PromptSession
        from prompt_toolkit.output import create_output

        lines = edited_lines(PromptSession(output=create_output(sys.stderr)))
    hold(
        model,
        opening,
        itertools.chain([] if first is None else [first], lines),
        settings,
        printer,
        is_typed(),
    )


def hold(
    model: LanguageModel,
    opening: list[dict[str, str]],
    lines: Iterable[str],
    settings: Options,
    printer: Printer,
    is_interactive: bool,
) -> None:
    messages = opening
    for line in lines:
        if is_interactive and (command := re.fullmatch(r"/([a-z]+)\s*", line)):
            if command[1] == "exit":
                return
            if command[1] == "clear":
                messages = opening
            else:
                click.echo(_HELP, err=True)
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            stream = model.chat(asked, **settings)
        except InputError as error:
            if not is_interactive:
                raise
            click.echo(printable(f"That message was left out: {error}"), err=True)  # the chat is not lost
            continue
        with suppress(KeyboardInterrupt):
            printer.show(stream)
        messages = [*asked, {"role": "assistant", "content": printer.text}]


def edited_lines(session: "PromptSession[str]") -> Iterator[str]:
    with suppress(EOFError):
        while True:
            if (line := session.prompt("> ")).strip():
                yield line


def _plain_lines() -> Iterator[str]:
    try:
        yield from (line.rstrip("\r\n") for line in sys.stdin or () if line.strip())
    except UnicodeDecodeError as error:
        raise InputError(f"stdin is not {error.encoding} text") from None
