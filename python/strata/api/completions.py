"""OpenAI Completions: a raw prompt, without the template."""

from typing import Any

from litestar import Response, post
from msgspec.structs import replace

from strata.api.access import owner_of
from strata.api.body import read_body
from strata.api.choices import ChoiceFields, ChoiceWriter, token_text
from strata.api.fields import TokenId, TopLogprobs
from strata.api.respond import Http, answer
from strata.api.writer import Json
from strata.errors import InvalidRequestError
from strata.events import Delta, TextDelta, TokenLogprobs
from strata.request import RawPrompt, Request


class CompletionBody(ChoiceFields, kw_only=True):
    prompt: str | list[str | TokenId | list[TokenId]]
    logprobs: TopLogprobs | None = None


def _prompt(body: CompletionBody) -> RawPrompt:
    match body.prompt:
        case str(text) | [str(text)]:
            return RawPrompt(text)
        case [list(ids)] | list(ids) if all(isinstance(id, int) for id in ids):
            return RawPrompt(tuple(id for id in ids if isinstance(id, int)))
    raise InvalidRequestError("prompt must be one string or one list of token ids", "prompt")


class CompletionWriter(ChoiceWriter):
    id_prefix = "cmpl-"
    chunk_object = reply_object = "text_completion"

    def __init__(self, body: CompletionBody, request: Request) -> None:
        super().__init__(body, request)
        self._offsets = [0]

    def delta(self, delta: Delta) -> None:
        if isinstance(delta, TextDelta):
            self.send_piece({"text": delta.text})

    def logprobs(self, token: TokenLogprobs) -> None:
        super().logprobs(token)
        self._offsets.append(self._offsets[-1] + len(token_text(token.chosen)))

    def logprobs_of(self, start: int, stop: int) -> Json:
        tokens = self.all_logprobs[start:stop]
        return {
            "tokens": [token_text(token.chosen) for token in tokens],
            "token_logprobs": [token.chosen.logprob for token in tokens],
            "top_logprobs": [{token_text(o): o.logprob for o in t.top} for t in tokens],
            "text_offset": self._offsets[start:stop],
        }

    def empty_choice(self) -> Json:
        return {"text": ""}

    def whole_choice(self) -> Json:
        return {"text": "".join(self.texts)}


async def writer_for(http: Http) -> CompletionWriter:
    body = await read_body(http, CompletionBody)
    request = body.request(_prompt(body), owner_of(http), "completions")
    return CompletionWriter(body, replace(request, top_logprobs=body.logprobs))


@post(["/v1/completions", "/completions"], status_code=200)
async def create_completion(request: Http) -> Response[Any]:
    return await answer(request, await writer_for(request))


ROUTES = [create_completion]
