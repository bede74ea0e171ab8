"""Which routes a model serves. It has the others too, to say why it does not."""

from litestar import Router
from litestar.handlers import BaseRouteHandler
from litestar.types import ControllerRouterHandler

from strata.api import (
    chat,
    completions,
    embeddings,
    infill,
    llama_server,
    messages,
    rerank,
    responses,
)
from strata.api.access import Connection
from strata.errors import InvalidRequestError
from strata.settings import Kind

_ROUTES: dict[Kind, list[ControllerRouterHandler]] = {
    "chat": [
        *chat.ROUTES,
        *completions.ROUTES,
        *infill.ROUTES,
        *messages.ROUTES,
        *responses.ROUTES,
        llama_server.apply_template,
    ],
    "embedding": [*embeddings.ROUTES],
    "reranking": [*rerank.ROUTES],
}
_ROLES: dict[Kind, str] = {
    "chat": "a model that writes text",
    "embedding": "an embedding model",
    "reranking": "a reranking model",
}


def routes_for(kind: Kind) -> list[Router]:
    return [
        Router(
            "/",
            route_handlers=routes,
            guards=[] if needed == kind else [_refuse],
            opt={"needs": needed},
        )
        for needed, routes in _ROUTES.items()
    ]


def post_paths() -> list[str]:
    """Of all kinds."""
    router = Router("/", route_handlers=[*llama_server.ROUTES, *routes_for("chat")])
    return [route.path for route in router.routes if "POST" in route.methods]


async def _refuse(connection: Connection, handler: BaseRouteHandler) -> None:
    service, needed = connection.app.state.service, handler.opt["needs"]
    message = (
        f"this route needs {_ROLES[needed]}, and {service.model_name} is {_ROLES[service.kind]}"
    )
    if (service.kind, needed) == ("chat", "embedding"):
        message += "; --embeddings serves it as one"
    elif needed == "chat" and service.settings.embeddings:
        message += " under --embeddings"
    raise InvalidRequestError(message, "model")
