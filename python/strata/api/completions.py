"""OpenAI Completions: a raw prompt, without the template."""

from functools import partial
from typing import Any

from litestar import Response, post
from msgspec.structs import replace

from strata.api.access import owner_of
from strata.api.body import read_body
from strata.api.choices import ChoiceFields, ChoiceWriter, token_text
from strata.api.fields import TokenId, TopLogprobs
from strata.api.respond import Http, Translated, answer
from strata.api.writer import Json, Reply
from strata.errors import InvalidRequestError
from strata.events import Delta, TextDelta, TokenLogprobs
from strata.request import RawPrompt, Request


class CompletionBody(ChoiceFields, kw_only=True):
    prompt: str | list[str | TokenId | list[TokenId]]
    logprobs: TopLogprobs | None = None


def to_request(body: CompletionBody, owner: str) -> Request:
    request = body.request(_prompt(body), owner, "completions")
    return replace(request, top_logprobs=body.logprobs)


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

    def __init__(self, body: CompletionBody, reply: Reply) -> None:
        super().__init__(body, reply)
        self._texts: list[str] = []
        self._offsets = [0]

    def begin(self) -> None:
        self.heartbeat()

    def delta(self, delta: Delta) -> None:
        if isinstance(delta, TextDelta):
            self._texts.append(delta.text)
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
        return {"text": "".join(self._texts)}


async def translated(http: Http) -> Translated:
    body = await read_body(http, CompletionBody)
    return to_request(body, owner_of(http)), partial(CompletionWriter, body)


@post(["/v1/completions", "/completions"], status_code=200)
async def create_completion(request: Http) -> Response[Any]:
    return await answer(request, *await translated(request))


ROUTES = [create_completion]
