"""The application: its routes, and what is common to all of them."""

from typing import Any

from litestar import Litestar, get
from litestar.config.cors import CORSConfig
from litestar.datastructures import State

from strata.api import chat, completions, messages, responses, status
from strata.api.access import guard
from strata.api.failures import failure_response
from strata.api.limits import MAX_BODY_BYTES
from strata.api.responses.archive import Archive
from strata.errors import OverloadedError
from strata.service import Service


@get("/health")
async def health(state: State) -> dict[str, str]:
    if state.service.engine.has_died:
        raise OverloadedError("the engine has stopped")
    return {"status": "ok"}


@get("/v1/models")
async def models(state: State) -> dict[str, Any]:
    """One list that both OpenAI's and Anthropic's clients can read."""
    service: Service = state.service
    name = service.model_name
    model = {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "strata",
        "type": "model",
        "display_name": name,
        "created_at": "1970-01-01T00:00:00Z",
        "context_length": service.context_tokens,
    }
    return {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}


def create_app(service: Service) -> Litestar:
    origins = list(service.settings.cors)
    return Litestar(
        route_handlers=[
            health,
            models,
            *chat.ROUTES,
            *completions.ROUTES,
            *messages.ROUTES,
            *responses.ROUTES,
            *status.ROUTES,
        ],
        state=State({"service": service, "archive": Archive(service.records)}),
        guards=[guard],
        cors_config=CORSConfig(allow_origins=origins) if origins else None,
        exception_handlers={Exception: failure_response},
        request_max_body_size=MAX_BODY_BYTES,
        openapi_config=None,
        logging_config=None,
    )
