"""Lets the long steps of preparing a request be cancelled, and give way to short requests.

Each request is prepared on a thread of its own, which calls `pace` now and then. Once it has used
its share of CPU time it needs the one slow lane to go on, so slow requests wait for each other, and
nothing waits for them.
"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from contextvars import ContextVar

SHARE_SECONDS = 0.1
# A step on this much text is slow in one piece, so it waits for the lane first.
_LARGE_CHARS = 200_000


class SlowLane:
    """First come, first served."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.line: list[Pace] = []
        self.is_closed = False

    def close(self) -> None:
        """Cancel all work, now and from now on."""
        self.is_closed = True


class Pace:
    """Of one request."""

    def __init__(self, lane: SlowLane) -> None:
        self._lane = lane
        self._is_cancelled = self._is_in_lane = False
        self._started_at = 0.0

    def cancel(self) -> None:
        """From any thread. The work ends at its next step."""
        with self._lane.changed:
            self._is_cancelled = True
            self._lane.changed.notify_all()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """To this thread's calls of `pace`."""
        self._started_at, token = time.thread_time(), _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)
            if self._is_in_lane:
                with self._lane.changed:
                    self._lane.line.remove(self)
                    self._lane.changed.notify_all()

    def step(self, chars: int) -> None:
        is_slow = chars > _LARGE_CHARS or time.thread_time() - self._started_at > SHARE_SECONDS
        if is_slow and not self._is_in_lane:
            lane, self._is_in_lane = self._lane, True
            with lane.changed:
                lane.line.append(self)
                lane.changed.wait_for(lambda: self._is_cancelled or lane.line[0] is self)
        if self._is_cancelled or self._lane.is_closed:
            raise CancelledError


_current: ContextVar[Pace | None] = ContextVar("pace", default=None)


def pace(chars: int = 0) -> None:
    """Before a step of work, on so much text. Raises `CancelledError` if nobody wants it now."""
    if current := _current.get():
        current.step(chars)
