"""Follows each request from the queue to its end."""

import logging
import secrets
import time
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from threading import Lock

from msgspec.structs import replace

from strata.events import Finished, Report
from strata.monitor.console import PROGRESS
from strata.monitor.lines import clipped, decode_line, finished_line, parties, prefill_line, quoted
from strata.monitor.metrics import Metrics
from strata.monitor.requests import RequestLog, RequestView, short_id, without_text
from strata.request import Scope

log = logging.getLogger(__name__)

# A shorter prefill or reply is over before anyone wonders about it.
LONG_SECONDS = 2.0
_REDRAW_SECONDS = 0.25
# Connections can be opened far faster than a log should grow.
_DROPPED_LINE_SECONDS = 60.0


@dataclass(slots=True)
class _Active:
    scope: Scope
    view: RequestView
    is_one_off: bool
    started_at: float = 0.0
    first_token_at: float | None = None

    @property
    def cached_tokens(self) -> int:
        return self.view.report.cached_tokens if self.view.report else 0

    @property
    def prefilled_tokens(self) -> int:
        return max(0, self.view.position - self.cached_tokens)

    def shown(self, report: Report) -> Report:
        return without_text(report) if self.is_one_off else report

    def move_to(self, position: int) -> None:
        self.view.position = position
        self.view.state = "reading" if position < self.view.prompt_tokens else "replying"


class Monitor:
    """One model's requests. Each ends once: `finished`, `cancelled`, `failed` or `withdrawn`.

    Any thread may call, but one at a time for a request. The lock guards only the lists.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic, model: str = "") -> None:
        self.model, self.metrics = model, Metrics()
        self._clock = clock
        self._lock = Lock()
        self._active: dict[str, _Active] = {}
        self._ended = RequestLog()
        self._redraw_at = 0.0
        self._dropped_line_at: dict[str, float] = {}

    def queued(
        self,
        id: str,
        scope: Scope,
        route: str,
        prompt_tokens: int,
        *,
        is_one_off: bool = False,
        client: str = "",
    ) -> None:
        view = RequestView(short_id(id), route, time.time(), prompt_tokens, self.model, client)
        with self._lock:
            self._active[id] = _Active(scope, view, is_one_off)

    def withdrawn(self, id: str) -> None:
        """The engine did not take it after all, so it will be listed as `refused`."""
        with self._lock:
            del self._active[id]

    def started(self, id: str, report: Report) -> None:
        request = self._active[id]
        request.started_at = self._clock()
        request.view.report = request.shown(report)
        request.move_to(report.cached_tokens)

    def progressed(self, id: str, position: int) -> None:
        request = self._active[id]
        request.move_to(position)
        seconds = self._clock() - request.started_at
        if seconds >= LONG_SECONDS and request.prefilled_tokens:
            total_tokens = request.view.prompt_tokens - request.cached_tokens
            log.info(prefill_line(request.prefilled_tokens, total_tokens, seconds), extra=PROGRESS)

    def encoding(self, id: str, is_waiting: bool) -> None:
        self._active[id].view.encoding_image = is_waiting
        if is_waiting:
            log.info("encoding an image", extra=PROGRESS)

    def decoded(self, id: str, reply_tokens: int) -> None:
        """Called for every token, while the GPU waits."""
        request, now = self._active[id], self._clock()
        request.view.written_tokens = reply_tokens
        if request.first_token_at is None:
            request.first_token_at = now
        elif seconds := now - request.first_token_at:
            # The first token came with the prompt's last batch.
            request.view.tokens_per_second = (reply_tokens - 1) / seconds
            if seconds >= LONG_SECONDS and now >= self._redraw_at:
                self._redraw_at = now + _REDRAW_SECONDS
                with self._lock:
                    views = [other.view for other in self._active.values()]
                log.info(decode_line(views), extra=PROGRESS)

    def finished(self, id: str, finished: Finished, call_names: Sequence[str]) -> None:
        request = self._active[id]
        finished = replace(finished, report=request.shown(finished.report))
        calls = () if request.is_one_off else tuple(map(clipped, call_names))
        view = self._end(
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
            calls=calls,
        ).view
        self.metrics.finished(view.route, finished)
        log.info(finished_line(view, finished))

    def cancelled(self, id: str) -> None:
        """The client left before the reply's first token."""
        request = self._end(id, state="finished", stop_reason="cancelled")
        view, prefilled = request.view, request.prefilled_tokens
        self.metrics.abandoned(view.route, "cancelled", prefilled)
        line = "%s %s cached=%d read=%d wrote=0 stop=cancelled %s"
        log.info(line, view.route, view.id, request.cached_tokens, prefilled, parties(view))

    def failed(self, id: str, message: str) -> None:
        error = None if self._active[id].is_one_off else clipped(message)
        request = self._end(id, state="failed", error=error)
        view = request.view
        self.metrics.abandoned(view.route, "error", request.prefilled_tokens)
        log.warning("%s %s failed: %s %s", view.route, view.id, quoted(message), parties(view))

    def fail_all(self, message: str) -> None:
        """The model's process has died."""
        for id in list(self._active):
            self.failed(id, message)

    def refused(
        self,
        scope: Scope | None,
        route: str,
        cause: str,
        message: str,
        prompt_tokens: int,
        client: str = "",
    ) -> None:
        """It was never queued. A caller without a valid key has no scope, and no list."""
        self.metrics.refused.labels(cause).inc()
        if scope is None:
            return
        id = short_id(secrets.token_hex())
        view = RequestView(id, clipped(route), time.time(), prompt_tokens, self.model, client)
        view.state, view.refused, view.error = "failed", cause, clipped(message)
        with self._lock:
            self._ended.add(scope, view)

    def dropped(self, cause: str, reason: str) -> None:
        """The server closed a connection, before it knew of a whole request."""
        self.metrics.dropped.labels(cause).inc()
        if (now := self._clock()) >= self._dropped_line_at.get(cause, now):
            self._dropped_line_at[cause] = now + _DROPPED_LINE_SECONDS
            log.warning("closed a connection: %s (logged once a minute at most)", reason)

    def forget(self, owner: str, id: str) -> None:
        """The user has deleted this turn."""
        with self._lock:
            for view in self._ended.of_owner(owner):
                if view.id == short_id(id):
                    view.drop_text()

    def read_ahead(self, tokens: int, seconds: float) -> None:
        self.metrics.read_ahead.inc(tokens)
        log.info("read ahead: %d tokens in %.3f s", tokens, seconds)

    def requests(self, scope: Scope) -> list[RequestView]:
        """The scope's running and recent requests, newest first."""
        with self._lock:
            views = self._ended.of(scope)
            views += [request.view for request in self._active.values() if request.scope == scope]
            return sorted(map(copy, views), key=lambda view: view.created, reverse=True)

    def _end(self, id: str, **changes: object) -> _Active:
        with self._lock:
            request = self._active.pop(id)
            request.view = replace(request.view, encoding_image=False, **changes)
            self._ended.add(request.scope, request.view)
        return request
