"""The application: what is common to all routes, on a single server and on the router."""

from typing import Any

from litestar import Litestar
from litestar.config.cors import CORSConfig
from litestar.datastructures import State
from litestar.types import ControllerRouterHandler

from strata.api import models, ollama, status
from strata.api.access import guard
from strata.api.limits import body_limit
from strata.api.refusals import noted_failure


def create_app(routes: list[ControllerRouterHandler], service: Any, **state: object) -> Litestar:
    """`service` has at least `settings`, `monitor` and `sees_images`."""
    origins = list(service.settings.cors)
    return Litestar(
        route_handlers=[*routes, *models.ROUTES, *ollama.ROUTES, *status.ROUTES],
        state=State({"service": service, **state}),
        guards=[guard],
        cors_config=CORSConfig(allow_origins=origins) if origins else None,
        exception_handlers={Exception: noted_failure},
        request_max_body_size=body_limit(service.sees_images),
        openapi_config=None,
        logging_config=None,
    )
