"""The requests that each scope may see."""

from collections import OrderedDict, deque
from typing import Literal

from msgspec import Struct

from strata.events import Report, StopReason, Timings

KEPT_PER_SCOPE = 100
# A client can make up any number of scopes with `cache_salt`.
KEPT_SCOPES = 256


class RequestView(Struct, frozen=True):
    """One entry of `GET /strata/requests`."""

    id: str
    route: str
    # Seconds since the Unix epoch.
    created: float
    prompt_tokens: int
    state: Literal["queued", "reading", "replying", "finished", "failed"] = "queued"
    # How much of the prompt is in the model, cached tokens included.
    position: int = 0
    # While it is reading, it waits for the encoder.
    encoding_image: bool = False
    report: Report | None = None
    timings: Timings | None = None
    stop_reason: StopReason | None = None
    reply_tokens: int = 0
    calls: tuple[str, ...] = ()
    error: str | None = None
    # The reply so far, while it is being written.
    written_tokens: int = 0
    tokens_per_second: float | None = None
    # Once it has ended.
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class RequestLog:
    """Ended requests, kept per scope so that a busy user does not empty another's list."""

    def __init__(self) -> None:
        self._scopes: OrderedDict[bytes, deque[RequestView]] = OrderedDict()

    def add(self, scope: bytes, view: RequestView) -> None:
        self._scopes.setdefault(scope, deque(maxlen=KEPT_PER_SCOPE)).append(view)
        self._scopes.move_to_end(scope)
        if len(self._scopes) > KEPT_SCOPES:
            self._scopes.popitem(last=False)

    def of(self, scope: bytes) -> list[RequestView]:
        return list(self._scopes.get(scope, ()))
