"""OpenAI Chat Completions.

Thread: the event loop.
May import: the rest of api, but no other protocol.
"""

from typing import Any

from litestar import Response, post

from strata.api.access import owner_of
from strata.api.body import read_body
from strata.api.chat.reply import ChatWriter
from strata.api.chat.request import ChatBody, to_request
from strata.api.respond import Http, answer, sees_images


async def writer_for(http: Http) -> ChatWriter:
    body = await read_body(http, ChatBody)
    return ChatWriter(body, to_request(body, owner_of(http), sees_images(http)))


@post(["/v1/chat/completions", "/chat/completions"], status_code=200)
async def create_chat_completion(request: Http) -> Response[Any]:
    return await answer(request, await writer_for(request))


ROUTES = [create_chat_completion]
