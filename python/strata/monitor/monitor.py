"""Follows each request from the queue to its end."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Lock

from msgspec.structs import replace

from strata.events import Finished, Report
from strata.monitor.console import PROGRESS
from strata.monitor.lines import clipped, finished_line, progress_line, quoted, writing_line
from strata.monitor.metrics import Metrics
from strata.monitor.requests import RequestLog, RequestView
from strata.request import Scope

log = logging.getLogger(__name__)

# A shorter read or reply is over before anyone wonders about it.
LONG_SECONDS = 2.0
_REDRAW_SECONDS = 0.25


@dataclass(slots=True)
class _Active:
    scope: bytes
    view: RequestView
    started_at: float = 0.0
    first_token_at: float | None = None

    @property
    def cached_tokens(self) -> int:
        return self.view.report.cached_tokens if self.view.report else 0

    @property
    def read_tokens(self) -> int:
        return max(0, self.view.position - self.cached_tokens)

    def move_to(self, position: int) -> None:
        state = "reading" if position < self.view.prompt_tokens else "replying"
        self.view = replace(self.view, state=state, position=position)


class Monitor:
    """Safe to use from any thread. A request ends once: `finished`, `cancelled` or `failed`."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.metrics = Metrics()
        self._clock = clock
        self._lock = Lock()
        self._active: dict[str, _Active] = {}
        self._history = RequestLog()
        self._redraw_at = 0.0

    def queued(self, id: str, scope: Scope, route: str, prompt_tokens: int) -> None:
        view = RequestView(id, route, time.time(), prompt_tokens)
        with self._lock:
            self._active[id] = _Active(scope.key, view)

    def started(self, id: str, report: Report) -> None:
        with self._lock:
            request = self._active[id]
            request.started_at = self._clock()
            request.view = replace(request.view, report=report)
            request.move_to(report.cached_tokens)

    def progressed(self, id: str, position: int) -> None:
        with self._lock:
            request = self._active[id]
            request.move_to(position)
        seconds = self._clock() - request.started_at
        if seconds >= LONG_SECONDS and request.read_tokens:
            total_tokens = request.view.prompt_tokens - request.cached_tokens
            log.info(progress_line(request.read_tokens, total_tokens, seconds), extra=PROGRESS)

    def encoding(self, id: str, is_waiting: bool) -> None:
        with self._lock:
            request = self._active[id]
            request.view = replace(request.view, encoding_image=is_waiting)
        if is_waiting:
            log.info("encoding an image", extra=PROGRESS)

    def wrote(self, id: str, reply_tokens: int) -> None:
        now = self._clock()
        with self._lock:
            request = self._active[id]
            if request.first_token_at is None:
                request.first_token_at = now
            seconds = now - request.first_token_at
            # The first token came with the prompt's last batch.
            rate = (reply_tokens - 1) / seconds if seconds else None
            request.view = replace(
                request.view, written_tokens=reply_tokens, tokens_per_second=rate
            )
            if seconds < LONG_SECONDS or now < self._redraw_at:
                return
            self._redraw_at = now + _REDRAW_SECONDS
            views = [other.view for other in self._active.values()]
        log.info(writing_line(views), extra=PROGRESS)

    def finished(self, id: str, finished: Finished, call_names: Sequence[str]) -> None:
        request = self._end(
            id,
            state="finished",
            position=finished.report.prompt_tokens,
            report=finished.report,
            timings=finished.timings,
            stop_reason=finished.reason,
            reply_tokens=len(finished.reply_ids),
            written_tokens=len(finished.reply_ids),
            drafted_tokens=finished.drafted_tokens,
            accepted_tokens=finished.accepted_tokens,
            calls=tuple(map(clipped, call_names)),
        )
        self.metrics.finished(request.view.route, finished)
        log.info(finished_line(id, request.view.route, finished, call_names))

    def cancelled(self, id: str) -> None:
        """The client left before the reply's first token."""
        request = self._end(id, state="finished", stop_reason="cancelled")
        route, cached, read = request.view.route, request.cached_tokens, request.read_tokens
        self.metrics.abandoned(route, "cancelled", read)
        log.info("%s %s cached=%d read=%d wrote=0 stop=cancelled", route, id, cached, read)

    def failed(self, id: str, message: str) -> None:
        request = self._end(id, state="failed", error=clipped(message))
        self.metrics.abandoned(request.view.route, "error", request.read_tokens)
        log.warning("%s %s failed: %s", request.view.route, id, quoted(message))

    def read_ahead(self, scope: Scope, tokens: int, seconds: float) -> None:
        self.metrics.read_ahead(tokens)
        log.info("read ahead: %d tokens in %.3f s", tokens, seconds)

    def requests(self, scope: Scope) -> list[RequestView]:
        """The scope's running and recent requests, newest first."""
        key = scope.key
        with self._lock:
            views = self._history.of(key)
            views += [request.view for request in self._active.values() if request.scope == key]
        return sorted(views, key=lambda view: view.created, reverse=True)

    def _end(self, id: str, **changes: object) -> _Active:
        with self._lock:
            request = self._active.pop(id)
            request.view = replace(request.view, encoding_image=False, **changes)
            self._history.add(request.scope, request.view)
        return request
