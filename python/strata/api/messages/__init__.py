"""Anthropic Messages.

Thread: the event loop.
May import: the rest of api, but no other protocol.
"""

from typing import Any

from litestar import Response, post

from strata.api.access import owner_of
from strata.api.body import decode
from strata.api.messages.reply import MessagesWriter
from strata.api.messages.request import MessagesBody, to_request
from strata.api.respond import Http, respond, sees_images, start, while_connected


@post("/v1/messages", status_code=200)
async def create_message(request: Http) -> Response[Any]:
    body = decode(await request.body(), MessagesBody)
    reply = await start(request, to_request(body, owner_of(request), sees_images(request)))
    return await respond(request, reply, MessagesWriter(body, reply))


@post("/v1/messages/count_tokens", status_code=200)
async def count_tokens(request: Http) -> dict[str, int]:
    body = decode(await request.body(), MessagesBody)
    service = request.app.state.service
    counting = service.count_tokens(to_request(body, owner_of(request), sees_images(request)))
    return {"input_tokens": await while_connected(request, counting)}


ROUTES = [create_message, count_tokens]
