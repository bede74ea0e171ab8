"""One reply's events, handed from the engine's thread to the event loop."""

import asyncio
import threading
from contextlib import suppress

from strata.engine import Engine, Job
from strata.errors import StrataError
from strata.events import Event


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

    def cancel(self) -> None:
        """Stop the work behind this reply. It is harmless once the reply has ended."""
        if self.job:
            self._engine.cancel(self.job)

    async def next_events(self, timeout_seconds: float | None = None) -> list[Event]:
        """All that is ready, or nothing after the time-out. A failure follows earlier events."""
        with self._lock:
            waiter = None if self._events or self._error else self._loop.create_future()
            self._waiter = waiter
        if waiter is not None:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout_seconds):
                    await waiter
        with self._lock:
            events, self._events = self._events, []
            if self._error is not None and not events:
                raise self._error
            return events

    def put(self, item: Event | StrataError) -> None:
        """From any thread."""
        with self._lock:
            if isinstance(item, StrataError):
                self._error = item
            else:
                self._events.append(item)
            waiter, self._waiter = self._waiter, None
        if waiter is not None:
            # The loop is closed if the server stopped first.
            with suppress(RuntimeError):
                self._loop.call_soon_threadsafe(_wake, waiter)


def _wake(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)
