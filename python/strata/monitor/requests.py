"""The requests that each scope may see."""

import re
from collections import defaultdict, deque
from typing import Literal

from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from strata.events import BrokenCall, Miss, Repair, Report, StopReason, Timings
from strata.request import Scope

KEPT_PER_SCOPE = 100
# A client can make up any number of scopes with `cache_salt`.
KEPT_SALTS_PER_KEY = 256
# A turn's whole id opens its conversation. Its start finds the row, and leaves 59 bits unknown.
SHOWN_ID_CHARACTERS = 6
_LIKE_AN_ID = re.compile(r"[A-Za-z0-9]{16,}")


class RequestView(Struct):
    """One entry of `GET /strata/requests`."""

    id: str
    route: str
    # Seconds since the Unix epoch.
    created: float
    prompt_tokens: int
    # Empty for one that was refused before a model was chosen.
    model: str = ""
    # What its User-Agent starts with.
    client: str = ""
    state: Literal["queued", "reading", "replying", "finished", "failed"] = "queued"
    # How much of the prompt is in the model, cached tokens included.
    position: int = 0
    # Its prefill waits for the encoder.
    encoding_image: bool = False
    report: Report | None = None
    timings: Timings | None = None
    stop_reason: StopReason | None = None
    reply_tokens: int = 0
    calls: tuple[str, ...] = ()
    error: str | None = None
    # The cause, if it failed before it was queued.
    refused: str | None = None
    # The reply so far, while it is being decoded.
    written_tokens: int = 0
    tokens_per_second: float | None = None
    # Once it has ended.
    drafted_tokens: int = 0
    accepted_tokens: int = 0

    def drop_text(self) -> None:
        """Keep the figures and causes, but nothing that the client or the model wrote."""
        self.calls, self.error = (), None
        self.report = self.report and without_text(self.report)


def without_text(report: Report) -> Report:
    return replace(
        report,
        misses=tuple(Miss(miss.cause, miss.tokens, "") for miss in report.misses),
        repairs=tuple(Repair(repair.kind) for repair in report.repairs),
        broken_calls=tuple(BrokenCall(call.kind) for call in report.broken_calls),
        unenforced=(),
        omitted=(),
    )


def short_id(turn_id: str) -> str:
    return turn_id[:SHOWN_ID_CHARACTERS]


def without_ids(text: str) -> str:
    """For a refusal's path and message, which may quote an id."""
    return _LIKE_AN_ID.sub(lambda found: f"{short_id(found[0])}...", text)


class RequestLog:
    """Ended requests, bounded for each key, so that a busy user does not empty another's list."""

    def __init__(self) -> None:
        self._owners: defaultdict[str, LRUCache[bytes, deque[RequestView]]] = defaultdict(
            lambda: LRUCache(KEPT_SALTS_PER_KEY)
        )

    def add(self, scope: Scope, view: RequestView) -> None:
        lists = self._owners[scope.owner]
        lists.setdefault(scope.key, deque(maxlen=KEPT_PER_SCOPE)).append(view)

    def of(self, scope: Scope) -> list[RequestView]:
        return list(self._owners[scope.owner].get(scope.key, ()))

    def of_owner(self, owner: str) -> list[RequestView]:
        return [view for views in self._owners[owner].values() for view in views]
