"""Any exception as a status and a message, in OpenAI's or Anthropic's shape."""

import logging
from typing import Any

from litestar import Request, Response
from litestar.exceptions import HTTPException
from msgspec import Struct

from strata.api.limits import body_limit
from strata.errors import ContextOverflowError, InvalidRequestError, OverloadedError, StrataError
from strata.settings import MIB

logger = logging.getLogger(__name__)

# Claude Code gives up at once on more than 60.
RETRY_AFTER_SECONDS = 5
_CLIENT_CLOSED_REQUEST = 499
_UNKNOWN_RESPONSE = "previous_response_not_found"

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    529: "overloaded_error",
}
_OPENAI_CODES = {
    401: "invalid_api_key",
    403: "permission_denied",
    404: "not_found",
    413: "request_too_large",
    500: "server_error",
    503: "overloaded",
}


class UnknownResponseError(InvalidRequestError):
    """A response or thread to continue is gone. Clients that see its code send their history."""


class UnknownModelError(InvalidRequestError):
    """The server has several models, and none of that name."""


class ClientLeftError(Exception):
    """Nobody is there to be answered."""


class Failure(Struct, frozen=True):
    status: int
    message: str
    param: str | None = None
    # OpenAI's, where the status does not imply it.
    code: str | None = None
    # Where OpenAI's clients look for other words than Anthropic's.
    openai_message: str | None = None

    def for_openai(self) -> dict[str, Any]:
        error = {
            "message": self.openai_message or self.message,
            "type": "server_error" if self.status >= 500 else "invalid_request_error",
            "param": self.param,
            "code": self.code or _OPENAI_CODES.get(self.status),
        }
        return {"error": error}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.anthropic_status, "invalid_request_error")
        error: dict[str, Any] = {"type": kind, "message": self.message}
        if self.code == _UNKNOWN_RESPONSE:
            error["details"] = {"error_code": "thread_not_found"}
        return {"type": "error", "error": error}

    @property
    def anthropic_status(self) -> int:
        if self.code == _UNKNOWN_RESPONSE:
            return 404
        return 529 if self.status == 503 else self.status


def failure_of(error: Exception) -> Failure:
    match error:
        case ContextOverflowError():
            words = (
                f"This model's maximum context length is {error.max_tokens} tokens. "
                f"However, your messages resulted in {error.prompt_tokens} tokens."
            )
            return Failure(400, str(error), code="context_length_exceeded", openai_message=words)
        case UnknownResponseError():
            return Failure(400, str(error), error.param, _UNKNOWN_RESPONSE)
        case UnknownModelError():
            return Failure(404, str(error), error.param, "model_not_found")
        case InvalidRequestError():
            return Failure(400, str(error), error.param)
        case OverloadedError():
            # A stream has no status left to send, so pi and opencode retry by these words.
            return Failure(503, f"service unavailable: {error}")
        case StrataError():
            return Failure(500, str(error))
        case HTTPException():
            return Failure(error.status_code, error.detail)
    logger.error("a request failed unexpectedly", exc_info=error)
    return Failure(500, "internal error; the server's log has the details")


def failure_response(http: Request[Any, Any, Any], error: Exception) -> Response[dict[str, Any]]:
    if isinstance(error, ClientLeftError):
        return Response({}, status_code=_CLIENT_CLOSED_REQUEST)
    failure = failure_of(error)
    if failure.status == 413:
        # Behind the router, the request's own model may have the lower one.
        sees_images = http.state.get("sees_images", http.app.state.service.sees_images)
        limit_mib = body_limit(sees_images) // MIB
        failure = Failure(413, f"the body is larger than the limit of {limit_mib} MiB")
    # These hold the request's frames in a cycle, so its megabytes would wait for a collection.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    headers = dict(error.headers or {}) if isinstance(error, HTTPException) else {}
    if failure.status == 503:
        headers["Retry-After"] = str(RETRY_AFTER_SECONDS)
    if http.scope["path"].startswith("/v1/messages") or "anthropic-version" in http.headers:
        status = failure.anthropic_status
        return Response(failure.for_anthropic(), status_code=status, headers=headers)
    return Response(failure.for_openai(), status_code=failure.status, headers=headers)
