"""`tensmith serve`."""

import logging
import signal
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, cast

import click

from tensmith.api.model import Model
from tensmith.base.text import printable
from tensmith.cli import options
from tensmith.cli.language_models import loading_options, open_language_engine
from tensmith.cli.remote import open_model
from tensmith.llm.checkpoint import locate
from tensmith.llm.extras import require_extra
from tensmith.llm.text_format import TextFormat, end_ids

if TYPE_CHECKING:
    from tensmith.serving.language import ServedModel
    from tensmith.serving.sentences import SentenceModel

_PACKAGES = ("starlette", "uvicorn", "prometheus_client", "tokenizers", "jinja2", "llguidance")


@click.command()
@options.model_argument
@click.option("--host", default="127.0.0.1", help="Default: 127.0.0.1. Any but loopback needs --api-key.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=8080, help="Default: 8080. With 0, any free one."
)
@click.option(
    "--api-key",
    envvar="TENSMITH_API_KEY",
    metavar="KEY",
    help="What clients must send. Default: $TENSMITH_API_KEY.",
)
@click.option("--insecure", is_flag=True, help="Serve beyond loopback with no key.")
@click.option("--name", help="The model's name in requests. Default: MODEL.")
@click.option("--parallel", type=click.IntRange(min=1), default=32, help="Replies made at once. Default: 32.")
@click.option(
    "--queue", type=click.IntRange(min=0), default=256, help="Requests that may wait. Default: 256."
)
@click.option(
    "--pooling",
    type=click.Choice(["mean", "cls", "last"]),
    help="Of a sentence model. Default: that of its 1_Pooling/config.json, or else mean.",
)
@loading_options
def serve(
    source: str,
    host: str,
    port: int,
    api_key: str | None,
    insecure: bool,
    name: str | None,
    parallel: int,
    queue: int,
    pooling: str | None,
    **loading: Any,
) -> None:
    """Answer OpenAI clients over HTTP with a model.

    MODEL is a language model's name on the Hugging Face hub, its folder or its GGUF file, or a sentence
    model's .onnx or .tsm file. To lend this machine to other Tensmith programs instead, use
    `tensmith server`.
    """
    require_extra(_PACKAGES, "serving")
    from tensmith.remote.arguments import is_loopback
    from tensmith.serving.app import bound_socket, open_server

    logging.basicConfig(format="%(levelname)s: %(message)s")
    with ExitStack() as stack:
        # Mistakes are reported before the download and the compile, which may take minutes.
        listener = stack.enter_context(bound_socket(host, port))
        address, port = listener.getsockname()[:2]
        if not (api_key or insecure or is_loopback(address)):
            raise click.UsageError(f"other machines can reach {address}: give --api-key, or else --insecure")
        is_file = source.endswith((".onnx", ".tsm"))
        model = (_sentence_model if is_file else _language_model)(stack, source, pooling, loading)
        server = stack.enter_context(
            open_server(
                model, name or source, host=host, api_key=api_key or None, parallel=parallel, queue=queue
            )
        )
        # Uvicorn raises its signal again once the requests have ended, which must not cut the closing short.
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, server.handle_exit))
        # A second Ctrl-C cancels the requests, and uvicorn would print a traceback for each.
        log = logging.getLogger("uvicorn.error")
        log.addFilter(is_news := lambda _: not server.force_exit)
        stack.callback(log.removeFilter, is_news)
        listener.listen()
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        click.echo(printable(f"Serving {name or source} at {url}"), err=True)
        server.run([listener])


def _language_model(
    stack: ExitStack, source: str, pooling: str | None, loading: dict[str, Any]
) -> "ServedModel":
    from tensmith.serving.language import ServedModel

    if pooling:
        raise click.UsageError("--pooling is for a sentence model")
    folder = locate(source)
    text, ends = TextFormat(folder), end_ids(folder)
    return stack.enter_context(ServedModel(open_language_engine(folder, **loading), text, ends))


def _sentence_model(
    stack: ExitStack, source: str, pooling: str | None, loading: dict[str, Any]
) -> "SentenceModel":
    from tensmith.serving.sentences import Companions, SentenceModel

    if loading["adapter"] or loading["cache_mb"] or loading["weights"] != "native" or loading["workers"] != 1:
        raise click.UsageError("--adapter, --cache-mb, --weights and --workers are for a language model")
    companions = Companions(source)
    recipe = options.Recipe({}, loading["target"], loading["precision"], None, device=loading["device"])
    pooling = pooling or companions.pooling()
    model = stack.enter_context(open_model(source, recipe, loading["threads"], None))
    return SentenceModel(cast(Model, model), companions, pooling)
