"""One reply's events, handed from the engine's thread to the event loop."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress

from strata.errors import StrataError
from strata.events import Event


class EventStream:
    def __init__(self, turn_id: str, prompt_tokens: int, loop: asyncio.AbstractEventLoop) -> None:
        self.id, self.prompt_tokens = turn_id, prompt_tokens
        # Stops the work behind this reply. It is harmless once the reply has ended.
        self.cancel: Callable[[], None] = lambda: None
        self.may_think = False
        self._loop = loop
        self._lock = threading.Lock()
        self._events: list[Event] = []
        self._error: StrataError | None = None
        self._waiter: asyncio.Future[None] | None = None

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
