"""OpenAI Responses.

Thread: the event loop.
May import: the rest of api, but no other protocol.
"""

import asyncio
from typing import TYPE_CHECKING, Annotated, Any

from litestar import MediaType, Response, delete, get, post
from litestar.exceptions import NotFoundException
from litestar.params import PathParameter

from strata.api.access import owner_of
from strata.api.archive import Archive
from strata.api.body import read_body
from strata.api.respond import Http, answer, sees_images, while_connected
from strata.api.responses.reply import CompactedWriter, CompactionWriter, ResponsesWriter
from strata.api.responses.request import translate
from strata.api.responses.stored import ID_PREFIX
from strata.api.responses.wire import CODEX_METADATA, TRIGGER, Item, ResponsesBody
from strata.api.writer import Json

if TYPE_CHECKING:
    from strata.service import Service

ResponseId = Annotated[str, PathParameter()]


async def writer_for(http: Http) -> ResponsesWriter:
    body = await read_body(http, ResponsesBody)
    kind = CompactionWriter if body.asks_for_summary else ResponsesWriter
    return await _writer(http, body, kind)


async def stored_body(http: Http, id: str) -> bytes:
    archive: Archive = http.app.state.archive
    stored = await asyncio.to_thread(archive.body, owner_of(http), _ours(id))
    if stored is None:
        raise _not_found(id)
    return stored


@post(["/v1/responses", "/responses"], status_code=200)
async def create_response(request: Http) -> Response[Any]:
    return await answer(request, await writer_for(request))


@post(["/v1/responses/compact", "/responses/compact"], status_code=200)
async def compact(request: Http) -> Response[Any]:
    body = await read_body(request, ResponsesBody)
    if not body.asks_for_summary:
        body.input = [*body.items(), Item(TRIGGER)]
    body.stream = body.store = False
    return await answer(request, await _writer(request, body, CompactedWriter))


@post(["/v1/responses/input_tokens", "/responses/input_tokens"], status_code=200)
async def count_input_tokens(request: Http) -> Json:
    writer = await writer_for(request)
    count = await while_connected(request, request.app.state.service.count_tokens(writer.request))
    return {"object": "response.input_tokens", "input_tokens": count}


@get(["/v1/responses/{id:str}", "/responses/{id:str}"])
async def get_response(request: Http, id: ResponseId) -> Response[bytes]:
    return Response(await stored_body(request, id), media_type=MediaType.JSON)


@delete(["/v1/responses/{id:str}", "/responses/{id:str}"], status_code=200)
async def delete_response(request: Http, id: ResponseId) -> Json:
    archive: Archive = request.app.state.archive
    scope = await asyncio.to_thread(archive.delete, owner_of(request), _ours(id))
    if scope is None:
        raise _not_found(id)
    service: Service = request.app.state.service
    turn_id = id.removeprefix(ID_PREFIX)
    service.monitor.forget(scope.owner, turn_id)
    await service.forget(scope, [turn_id])
    return {"id": id, "object": "response.deleted", "deleted": True}


async def _writer(http: Http, body: ResponsesBody, kind: type[ResponsesWriter]) -> ResponsesWriter:
    archive: Archive = http.app.state.archive
    given = body, owner_of(http), archive, http.headers.get(CODEX_METADATA), sees_images(http)
    # Only a request that names stored things may have to wait for the disk.
    if body.refers_to_archive():
        return kind(body, await asyncio.to_thread(translate, *given), archive)
    return kind(body, translate(*given), archive)


def _ours(id: str) -> str:
    """The store has other documents too."""
    if not id.startswith(ID_PREFIX):
        raise _not_found(id)
    return id


def _not_found(id: str) -> NotFoundException:
    return NotFoundException(f"no response with the id {id!r:.100} is stored")


ROUTES = [create_response, compact, count_input_tokens, get_response, delete_response]
