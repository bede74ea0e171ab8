"""One reply's events, handed from the engine's thread to the event loop."""

import asyncio
import threading
from contextlib import suppress

from strata.engine import Engine, Job
from strata.errors import StrataError
from strata.events import Event, Finished

# Tokens that come faster than this are handed on together. Waking the event loop for each would
# take the GIL from the engine at every pass. The first token and the end never wait.
GATHER_SECONDS = 0.025
_ENDS = Finished, StrataError


class EventStream:
    def __init__(self, turn_id: str, model_name: str, engine: Engine) -> None:
        self.id, self.model_name = turn_id, model_name
        self.job: Job | None = None
        self.may_think = False
        self._engine, self._loop = engine, asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._events: list[Event] = []
        self._error: StrataError | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._waits_for_end = self._has_ended = False
        self._gathers_until = 0.0

    def cancel(self) -> None:
        """Stop the work behind this reply. It is harmless once the reply has ended."""
        if self.job:
            self._engine.cancel(self.job)

    async def next_events(self, timeout_seconds: float | None = None) -> list[Event]:
        """All that is ready, or nothing after the time-out. A failure follows earlier events."""
        if (pause_seconds := self._gathers_until - self._loop.time()) > 0:
            await self._wait(pause_seconds, for_end=True)
        await self._wait(timeout_seconds, for_end=False)
        with self._lock:
            events, self._events = self._events, []
            if self._error is not None and not events:
                raise self._error
        if events:
            self._gathers_until = self._loop.time() + GATHER_SECONDS
        return events

    async def _wait(self, seconds: float | None, *, for_end: bool) -> None:
        with self._lock:
            if self._has_ended or (self._events and not for_end):
                return
            self._waiter, self._waits_for_end = (waiter := self._loop.create_future()), for_end
        timer = None if seconds is None else self._loop.call_later(seconds, _wake, waiter)
        try:
            await waiter
        finally:
            if timer:
                timer.cancel()

    def put(self, item: Event | StrataError) -> None:
        """From any thread."""
        with self._lock:
            if isinstance(item, StrataError):
                self._error = item
            else:
                self._events.append(item)
            if isinstance(item, _ENDS):
                self._has_ended = True
            elif self._waits_for_end:
                return
            waiter, self._waiter = self._waiter, None
        if waiter is not None:
            # The loop is closed if the server stopped first.
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(_wake, waiter)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
