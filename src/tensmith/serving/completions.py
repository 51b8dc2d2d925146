"""`POST /v1/completions`."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated, Literal, cast

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from tensmith.llm.logprobs import TokenLogprob
from tensmith.llm.streams import Stream
from tensmith.serving import fields
from tensmith.serving.bodies import read_body
from tensmith.serving.errors import RefusalError
from tensmith.serving.language import ServedModel
from tensmith.serving.sending import Json, answer, heading
from tensmith.serving.updates import Update


class _Completion(fields.Sampling, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: fields.Count = 16
    n: Annotated[int, Meta(ge=1, le=fields.MOST_CHOICES)] = 1
    logprobs: fields.TopCount | None = None
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


async def completions(request: Request) -> Response:
    body = await read_body(request, _Completion)
    choices = _Choices(request.app.state.model, body, one_or_many(body.prompt, "prompt"))
    updates = await request.app.state.generator.start(request, choices.streams)
    return await answer(heading(request, "cmpl-", "text_completion"), body, body.n, updates, choices)


def one_or_many(given: str | list[str | int | list[int]], field: str) -> list[str | list[int]]:
    """Each is a text, or its ids."""
    if isinstance(given, str) or all(isinstance(each, int) for each in given):
        return [cast(str | list[int], given)]
    if any(isinstance(each, int) for each in given):
        raise RefusalError(f"{field} mixes token ids with other things", field)
    return cast(list[str | list[int]], given)


class _Choices:
    def __init__(self, model: ServedModel, body: _Completion, prompts: list[str | list[int]]) -> None:
        if len(prompts) * body.n > fields.MOST_CHOICES:
            raise RefusalError(
                f"n times the number of prompts may be at most {fields.MOST_CHOICES}", "prompt"
            )
        self._model, self._body, self._prompts = model, body, prompts
        self._echoes: list[tuple[str, int, list[TokenLogprob]]] = []  # the text, the first id, the others
        self._offsets: dict[int, int] = {}  # of each choice that has begun

    def streams(self) -> Iterator[Stream[str] | None]:
        model, body = self._model, self._body
        for prompt, ids in zip(self._prompts, [*map(model.ids_of, self._prompts)]):
            if body.echo:
                text = prompt if isinstance(prompt, str) else model.tokenizer.decode(ids, False)
                scores = []
                for score in () if body.logprobs is None else model.prompt_logprobs(ids, body.logprobs):
                    scores.append(score)
                    yield None
                self._echoes.append((text, ids[0], scores))
            for choice in range(body.n):
                yield model.complete(
                    ids, body.options(choice, max_tokens=body.max_tokens, logprobs=body.logprobs)
                )

    def __call__(self, update: Update) -> Json:
        text, unscored, scored = update.content, [], update.logprobs
        if self._body.echo and update.choice not in self._offsets:
            prompt, first, others = self._echoes[update.choice // self._body.n]
            text, unscored, scored = prompt + text, [first], others + scored
        tokens = [*map(self._model.spelling, unscored + [each.id for each in scored])]
        *offsets, self._offsets[update.choice] = accumulate(
            map(len, tokens), initial=self._offsets.get(update.choice, 0)
        )
        blanks = [None] * len(unscored)
        logprobs = {
            "tokens": tokens,
            "token_logprobs": [*blanks, *(each.logprob for each in scored)],
            "top_logprobs": [*blanks, *map(self._likeliest, scored)],
            "text_offset": offsets,
        }
        return {
            "index": update.choice,
            "text": text,
            "logprobs": None if self._body.logprobs is None else logprobs,
            "finish_reason": update.ended and update.ended.finish_reason,
        }

    def _likeliest(self, record: TokenLogprob) -> dict[str, float]:
        """With the chosen token, as OpenAI has it."""
        return {self._model.spelling(id): x for id, x in (record.top | {record.id: record.logprob}).items()}
