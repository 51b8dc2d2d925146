"""`tensmith generate`."""

import sys
from typing import Any, cast

import click

from tensmith.base.errors import InputError
from tensmith.cli import options
from tensmith.cli.conversation import converse, is_typed
from tensmith.cli.language_models import loading_options, open_language_engine
from tensmith.cli.replies import Printer
from tensmith.llm.checkpoint import Checkpoint, locate
from tensmith.llm.extras import require_extra
from tensmith.llm.model import LanguageModel
from tensmith.llm.options import DEFAULT_MAX_TOKENS, Options, checked_sampler, checked_stop_strings
from tensmith.llm.text_format import TextFormat, end_ids


@click.command()
@options.model_argument
@click.argument("prompt", required=False)
@click.option("--chat", is_flag=True, help="Hold a conversation, with one message a line of stdin.")
@click.option("--raw", is_flag=True, help="Continue the prompt as it is, without the chat template.")
@click.option("--system", metavar="TEXT", help="The system prompt.")
@click.option(
    "--max-tokens",
    type=click.IntRange(min=0),
    default=DEFAULT_MAX_TOKENS,
    help=f"The most tokens in a reply. Default: {DEFAULT_MAX_TOKENS}.",
)
@click.option("--temperature", type=float, help="Default: 0, which is greedy; 1 with any of the next three.")
@click.option("--top-k", type=int, help="Sample from this many of the likeliest tokens.")
@click.option("--top-p", type=float, help="Sample from the likeliest tokens that hold this probability.")
@click.option(
    "--min-p", type=float, help="Sample from the tokens at least this likely, relative to the best."
)
@click.option(
    "--repetition-penalty", type=float, help="Above 1, makes tokens that have appeared less likely."
)
@click.option("--seed", type=int, help="Makes sampling repeatable.")
@click.option("--stop", multiple=True, metavar="TEXT", help="End a reply before this text. Repeatable.")
@click.option(
    "--stop-id", "stop_ids", type=click.IntRange(min=0), multiple=True, help="Or at this token. Repeatable."
)
@click.option("--ignore-eos", is_flag=True, help="Go on past the model's own end tokens.")
@loading_options
@options.json_option
def generate(
    source: str,
    prompt: str | None,
    chat: bool,
    raw: bool,
    system: str | None,
    ignore_eos: bool,
    adapter: str | None,
    weights: str,
    workers: int,
    cache_mb: int | None,
    threads: int | None,
    precision: str,
    target: str,
    device: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Answer PROMPT with a language model.

    MODEL is a name on the Hugging Face hub, a folder or a GGUF file. A model with no chat template continues
    PROMPT.
    Without PROMPT, or with -, stdin is the prompt. If that is a terminal, a conversation starts instead.
    """
    # Mistakes are reported before the download and the compile, which may take minutes.
    if raw and (chat or system is not None):
        raise click.UsageError("--raw leaves out the chat template, which --chat and --system need")
    if chat and prompt == "-":
        raise click.UsageError("--chat reads its messages from stdin, so that cannot also be the prompt")
    settings = cast(Options, given | {"stop_at_eos": not ignore_eos})
    checked_sampler(settings)
    checked_stop_strings(settings["stop"])
    require_extra()
    folder = locate(source)
    Checkpoint(folder)  # what is wrong with the model matters more than what is wrong with its tokenizer
    text, ends = TextFormat(folder), end_ids(folder)
    if chat or system is not None:
        text.require_template()
    raw = raw or not text.has_template
    if prompt is None and is_typed():
        if raw:
            raise click.UsageError("give a PROMPT to continue")
        chat = True
    if not chat and prompt in (None, "-"):
        prompt = _read_prompt(raw)

    messages = [] if system is None else [{"role": "system", "content": system}]
    engine = open_language_engine(
        folder,
        adapter,
        weights=weights,
        workers=workers,
        cache_mb=cache_mb,
        threads=threads,
        precision=precision,
        target=target,
        device=device,
    )
    with LanguageModel(engine, text, ends) as model:
        printer = Printer(as_json)
        if chat:
            converse(model, messages, prompt, settings, printer)
        elif raw:
            printer.show(model.generate(prompt or "", **settings))
        else:
            printer.show(model.chat([*messages, {"role": "user", "content": prompt}], **settings))


def _read_prompt(raw: bool) -> str:
    try:
        prompt = "" if sys.stdin is None else sys.stdin.read()
    except UnicodeDecodeError as error:
        raise InputError(f"stdin is not {error.encoding} text") from None
    if not prompt.strip():
        raise click.UsageError("give a PROMPT, as an argument or on stdin")
    return prompt if raw else prompt.removesuffix("\n")
