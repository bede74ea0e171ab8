"""The application: its routes, and what is common to all of them."""

from litestar import Litestar, get
from litestar.config.cors import CORSConfig
from litestar.datastructures import State

from strata.api import kinds, llama_server, models, status
from strata.api.access import guard
from strata.api.archive import Archive
from strata.api.limits import body_limit
from strata.api.refusals import noted_failure
from strata.errors import OverloadedError
from strata.llama.files import ModelFiles
from strata.service import AnyService, Service


@get(["/health", "/v1/health"])
async def health(state: State) -> dict[str, str]:
    if state.service.engine.has_died:
        raise OverloadedError("the engine has stopped")
    return {"status": "ok"}


def create_app(service: AnyService, model_files: ModelFiles) -> Litestar:
    origins = list(service.settings.cors)
    archive = Archive(service.records) if isinstance(service, Service) else None
    return Litestar(
        route_handlers=[
            health,
            *models.ROUTES,
            *llama_server.ROUTES,
            *kinds.routes_for(service.kind),
            *status.ROUTES,
        ],
        state=State({"service": service, "archive": archive, "model_files": model_files}),
        guards=[guard],
        cors_config=CORSConfig(allow_origins=origins) if origins else None,
        exception_handlers={Exception: noted_failure},
        request_max_body_size=body_limit(service.sees_images),
        openapi_config=None,
        logging_config=None,
    )
