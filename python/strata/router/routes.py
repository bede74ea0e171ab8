"""The router's own routes, and those that it hands on."""

from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import msgspec
from litestar import delete, get, post, route
from litestar.exceptions import HTTPException
from litestar.response import Stream
from litestar.types import ASGIApp, ControllerRouterHandler
from msgspec import Struct

from strata import __version__
from strata.api import chat, completions, infill, messages, responses
from strata.api.body import read_body
from strata.api.limits import body_limit
from strata.api.respond import STREAM_HEADERS, Http, while_connected
from strata.api.writer import Json
from strata.errors import InvalidRequestError, StartupError
from strata.router.models import Models
from strata.router.pool import Model
from strata.router.proxy import Exchange, WriterFor

_STREAMS: dict[str, WriterFor] = {
    "/chat/completions": chat.writer_for,
    "/completions": completions.writer_for,
    "/infill": infill.writer_for,
    "/messages": messages.writer_for,
    "/responses": responses.writer_for,
}


class _Addressed(Struct):
    """What the router needs of any body."""

    model: str | None = None
    stream: Any = None


async def forward(request: Http) -> ASGIApp:
    body = await read_body(request, _Addressed)
    model = _models(request).named(body.model or request.query_params.get("model"))
    if len(request.state.body) > body_limit(model.card.sees_images):
        request.state.sees_images = False
        raise HTTPException(status_code=413)
    path = request.scope["path"].removeprefix("/v1")
    writer_for = _STREAMS.get(path) if body.stream is True else None
    return Exchange(request, model, writer_for, _may_load(request)).respond


@delete(["/v1/responses/{id:str}", "/responses/{id:str}"], status_code=200)
async def delete_response(request: Http) -> ASGIApp:
    """Only the model that made a response can cut it out of its state, and keep the rest."""
    models = _models(request)
    stored = await responses.stored_body(request, request.path_params["id"])
    choices = [model for model in models.all.values() if model.card.kind == "chat"]
    choices.sort(key=lambda model: model.run is None)
    with suppress(InvalidRequestError):
        choices.insert(0, models.named(msgspec.json.decode(stored, type=_Addressed).model))
    for model in choices:
        with suppress(StartupError):
            await while_connected(request, _loaded(models, model, True))
            if model.card.kind == "chat":
                return Exchange(request, model).respond
    raise StartupError("no model can be loaded to delete it; use `strata cache clear`")


@get(["/health", "/v1/health"])
async def health() -> Json:
    return {"status": "ok"}


@get("/props")
async def props(request: Http) -> Json:
    models, name = _models(request), request.query_params.get("model")
    model = models.named(name) if name else models.default
    routing = models.settings.routing
    # One model that sleeps answers as it would without the router.
    is_meant = name or not routing.has_several
    if model and is_meant and model.status not in ("loaded", "sleeping"):
        await while_connected(request, _loaded(models, model, _may_load(request)))
    own: Json = {}
    if model and model.loaded:
        own = model.loaded.props | {"is_sleeping": model.status == "sleeping"}
    if name:
        return own
    return own | {
        "role": "router",
        "max_instances": routing.models_max,
        "models_autoload": routing.models_autoload,
        "build_info": f"strata {__version__}",
    }


@post(["/models/load", "/v1/models/load"], status_code=200)
async def load_model(request: Http) -> Json:
    models, body = _models(request), await read_body(request, _Addressed)
    models.pool.load(models.named(body.model, or_default=False))
    return {"success": True}


@post(["/models/unload", "/v1/models/unload"], status_code=200)
async def unload_model(request: Http) -> Json:
    models, body = _models(request), await read_body(request, _Addressed)
    model = models.named(body.model, or_default=False)
    if model.run:
        model.run.starts_again = False
        models.pool.unload(model.run, "a client asked for that")
    else:
        model.status = "unloaded"
        models.pool.notify()
    return {"success": True}


@get(["/models/sse", "/v1/models/sse"])
async def model_events(request: Http) -> Stream:
    return Stream(_events(_models(request)), media_type="text/event-stream", headers=STREAM_HEADERS)


@route(["/models", "/v1/models"], http_method=["POST", "DELETE"], status_code=200)
async def change_models() -> Json:
    raise InvalidRequestError(
        "no request downloads or deletes a model: change the models' folder or the preset, "
        "and GET /models?reload=1"
    )


def routes(paths_of_workers: list[str]) -> list[ControllerRouterHandler]:
    own = [health, delete_response, props, load_model, unload_model, model_events, change_models]
    return [post(paths_of_workers)(forward), responses.get_response, *own]


def _models(http: Http) -> Models:
    models: Models = http.app.state.models
    return models


def _may_load(http: Http) -> bool:
    asked = http.query_params.get("autoload")
    return asked in ("true", "1") if asked else _models(http).settings.routing.models_autoload


async def _loaded(models: Models, model: Model, may_load: bool) -> None:
    async with models.pool.use(model, may_load=may_load):
        pass


async def _events(models: Models) -> AsyncIterator[bytes]:
    def statuses() -> dict[str, str]:
        return {id: model.status for id, model in models.all.items()}

    known = statuses()
    yield b": listening\n\n"
    while not models.pool.is_stopping:
        await models.pool.until(lambda: statuses() != known)  # noqa: B023
        before, known = known, statuses()
        events: list[Json] = [
            {"model": id, "event": "status_change", "data": {"status": status}}
            for id, status in known.items()
            if before.get(id, status) != status
        ]
        if before.keys() != known.keys():
            events.append({"model": "*", "event": "models_reload"})
        yield b"".join(b"data: %b\n\n" % msgspec.json.encode(event) for event in events)
