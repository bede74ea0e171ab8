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
from strata.api.respond import Http, respond, sees_images, start


@post(["/v1/chat/completions", "/chat/completions"], status_code=200)
async def create_chat_completion(request: Http) -> Response[Any]:
    body = await read_body(request, ChatBody)
    reply = await start(request, to_request(body, owner_of(request), sees_images(request)))
    return await respond(request, reply, ChatWriter(body, reply))


ROUTES = [create_chat_completion]
