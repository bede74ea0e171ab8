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
from strata.api.messages.request import translate
from strata.api.messages.wire import MessagesBody
from strata.api.respond import Http, answer, sees_images, while_connected
from strata.request import Scope


async def writer_for(http: Http) -> MessagesWriter:
    body, owner, earlier = await read_body(http, MessagesBody), owner_of(http), StoredChain()
    archive: Archive = http.app.state.archive
    if body.thread and body.thread.type == "continue":
        scope, id = Scope(owner, body.cache_salt or ""), body.thread.previous_message_id
        earlier = await asyncio.to_thread(_thread, archive, scope, id)
    return MessagesWriter(body, translate(body, owner, earlier, sees_images(http)), archive)


@post("/v1/messages", status_code=200)
async def create_message(request: Http) -> Response[Any]:
    return await answer(request, await writer_for(request))


@post("/v1/messages/count_tokens", status_code=200)
async def count_tokens(request: Http) -> dict[str, int]:
    writer = await writer_for(request)
    counting = request.app.state.service.count_tokens(writer.request)
    return {"input_tokens": await while_connected(request, counting)}


def _thread(archive: Archive, scope: Scope, id: str) -> StoredChain:
    if id.startswith(ID_PREFIX) and (found := archive.history(scope, id)):
        return found
    message = f"no thread ends with {id!r:.100}; send the full history and create a new thread"
    raise UnknownResponseError(message, "thread.previous_message_id")


ROUTES = [create_message, count_tokens]
