"""Anthropic Messages.

Thread: the event loop.
May import: the rest of api, but no other protocol.
"""

import asyncio
from typing import Any

from litestar import Response, post

from strata.api.access import owner_of
from strata.api.archive import Archive, StoredChain
from strata.api.body import read_body
from strata.api.failures import UnknownResponseError
from strata.api.messages.reply import ID_PREFIX, MessagesWriter
from strata.api.messages.request import Translation, translate
from strata.api.messages.wire import MessagesBody
from strata.api.respond import Http, respond, sees_images, start, while_connected
from strata.request import Scope


@post("/v1/messages", status_code=200)
async def create_message(request: Http) -> Response[Any]:
    body = await read_body(request, MessagesBody)
    translation = await _translated(request, body)
    reply = await start(request, translation.request)
    writer = MessagesWriter(body, translation, request.app.state.archive, reply)
    return await respond(request, reply, writer)


@post("/v1/messages/count_tokens", status_code=200)
async def count_tokens(request: Http) -> dict[str, int]:
    translation = await _translated(request, await read_body(request, MessagesBody))
    counting = request.app.state.service.count_tokens(translation.request)
    return {"input_tokens": await while_connected(request, counting)}


async def _translated(http: Http, body: MessagesBody) -> Translation:
    owner, earlier = owner_of(http), StoredChain()
    if body.thread and body.thread.type == "continue":
        scope, id = Scope(owner, body.cache_salt or ""), body.thread.previous_message_id
        earlier = await asyncio.to_thread(_thread, http.app.state.archive, scope, id)
    return translate(body, owner, earlier, sees_images(http))


def _thread(archive: Archive, scope: Scope, id: str) -> StoredChain:
    if id.startswith(ID_PREFIX) and (found := archive.history(scope, id)):
        return found
    message = f"no thread ends with {id!r:.100}; send the full history and create a new thread"
    raise UnknownResponseError(message, "thread.previous_message_id")


ROUTES = [create_message, count_tokens]
