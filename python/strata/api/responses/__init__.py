"""OpenAI Responses.

Thread: the event loop.
May import: the rest of api, but no other protocol.
"""

import asyncio
from typing import Annotated, Any

from litestar import MediaType, Response, delete, get, post
from litestar.exceptions import NotFoundException
from litestar.params import PathParameter

from strata.api.access import owner_of
from strata.api.archive import Archive
from strata.api.body import read_body
from strata.api.respond import Http, respond, sees_images, start
from strata.api.responses.reply import ResponsesWriter
from strata.api.responses.request import translate
from strata.api.responses.stored import ID_PREFIX
from strata.api.responses.wire import CODEX_METADATA, ResponsesBody
from strata.api.writer import Json
from strata.service import Service

ResponseId = Annotated[str, PathParameter()]


@post(["/v1/responses", "/responses"], status_code=200)
async def create_response(request: Http) -> Response[Any]:
    body = await read_body(request, ResponsesBody)
    archive: Archive = request.app.state.archive
    given = body, owner_of(request), archive, request.headers.get(CODEX_METADATA)
    # Only a request that names stored things may have to wait for the disk.
    if body.refers_to_archive():
        translation = await asyncio.to_thread(translate, *given, sees_images(request))
    else:
        translation = translate(*given, sees_images(request))
    reply = await start(request, translation.request)
    return await respond(request, reply, ResponsesWriter(body, translation, archive, reply))


@get(["/v1/responses/{id:str}", "/responses/{id:str}"])
async def get_response(request: Http, id: ResponseId) -> Response[bytes]:
    archive: Archive = request.app.state.archive
    stored = await asyncio.to_thread(archive.body, owner_of(request), _ours(id))
    if stored is None:
        raise _not_found(id)
    return Response(stored, media_type=MediaType.JSON)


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


def _ours(id: str) -> str:
    """The store has other documents too."""
    if not id.startswith(ID_PREFIX):
        raise _not_found(id)
    return id


def _not_found(id: str) -> NotFoundException:
    return NotFoundException(f"no response with the id {id!r:.100} is stored")


ROUTES = [create_response, get_response, delete_response]
