"""A request that is refused gets a line in the log, a row in its caller's list, and is counted."""

import logging
from contextlib import suppress
from typing import Any

from litestar import Response
from litestar.exceptions import InternalServerException, NotAuthorizedException
from msgspec import Struct

from strata.api.access import owner_of
from strata.api.body import decode
from strata.api.failures import ClientLeftError, failure_response
from strata.api.respond import Http, client_of
from strata.errors import ContextOverflowError, InvalidRequestError
from strata.monitor.lines import quoted
from strata.monitor.requests import without_ids
from strata.request import Scope

log = logging.getLogger(__name__)

_CAUSES = {
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    405: "not_found",
    413: "too_large",
    500: "server_error",
    503: "overloaded",
    529: "overloaded",
}
_ROUTES = {
    "/chat/completions": "chat",
    "/completions": "completions",
    "/embedding": "embeddings",
    "/embeddings": "embeddings",
    "/infill": "infill",
    "/messages": "messages",
    "/rerank": "rerank",
    "/reranking": "rerank",
    "/responses": "responses",
}


class _Privacy(Struct):
    """The fields of any protocol's body that say who may see what of it."""

    cache_salt: Any = None
    strata_checkpoint: Any = None


def noted_failure(http: Http, error: Exception) -> Response[dict[str, Any]]:
    response = failure_response(http, error)
    # One that was queued has its row, and the page asks without a key until it has one.
    if http.method == "POST" and not (http.state.get("was_queued") or _has_left(error)):
        _note(http, error, response.status_code or 500, response.content["error"]["message"])
    return response


def _has_left(error: Exception) -> bool:
    # Litestar's words for an upload that broke off.
    broke_off = isinstance(error, InternalServerException) and "disconnected" in error.detail
    return broke_off or isinstance(error, ClientLeftError)


def _note(http: Http, error: Exception, status: int, message: str) -> None:
    privacy, scope = _Privacy(), None
    with suppress(InvalidRequestError):
        privacy = decode(http.state.get("body", b""), _Privacy)
    with suppress(NotAuthorizedException):
        scope = Scope(owner_of(http), str(privacy.cache_salt or ""))
    cause, prompt_tokens = _CAUSES.get(status, "invalid_request"), 0
    if isinstance(error, ContextOverflowError):
        cause, prompt_tokens = "context_overflow", error.prompt_tokens
    # Such a message may quote the request.
    if privacy.strata_checkpoint is False and isinstance(error, InvalidRequestError):
        message = "a one-off request is not valid; only its client is told why"
    path, message = without_ids(http.scope["path"]), without_ids(message)
    log.warning("%s refused with %d: %s", quoted(path), status, quoted(message))
    route = _ROUTES.get(path.removeprefix("/v1"), path)
    # The router has one for each model, once that is known.
    monitor = http.state.get("monitor") or http.app.state.service.monitor
    monitor.refused(scope, route, cause, message, prompt_tokens, client_of(http))
