"""OpenAI Chat Completions.

Thread: the event loop.
May import: the rest of api, but no other protocol.
"""

from functools import partial
from typing import Any

from litestar import Response, post

from strata.api.access import owner_of
from strata.api.body import read_body
from strata.api.chat.reply import ChatWriter
from strata.api.chat.request import ChatBody, to_request
from strata.api.respond import Http, Translated, answer, sees_images


async def translated(http: Http) -> Translated:
    body = await read_body(http, ChatBody)
    return to_request(body, owner_of(http), sees_images(http)), partial(ChatWriter, body)


@post(["/v1/chat/completions", "/chat/completions"], status_code=200)
async def create_chat_completion(request: Http) -> Response[Any]:
    return await answer(request, *await translated(request))


ROUTES = [create_chat_completion]
