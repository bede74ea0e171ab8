"""Runs the preparing of requests off the event loop: counted, fair and cancellable."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import TypeVar, TypeVarTuple

from strata.errors import SHUTTING_DOWN, TOO_MANY_WAITING, OverloadedError
from strata.system.pacing import Pace, SlowLane

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


class Preparer:
    """`room` says how many more requests the engine would take."""

    def __init__(self, room: Callable[[], int]) -> None:
        self._room = room
        self._lane = SlowLane()
        self._lock = threading.Lock()
        self._running: set[Pace] = set()
        self._is_closed = False

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        pace, result = Pace(self._lane), Future[T]()
        with self._lock:
            if self._is_closed:
                raise OverloadedError(SHUTTING_DOWN)
            if len(self._running) >= self._room():
                raise OverloadedError(TOO_MANY_WAITING)
            # A daemon, so that a step which cannot be interrupted does not hold up the exit.
            given = pace, result, work, *arguments
            threading.Thread(None, self._work, "strata-prepare", given, daemon=True).start()
            self._running.add(pace)
        try:
            return await asyncio.wrap_future(result)
        finally:
            pace.cancel()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for pace in self._running:
                pace.cancel()

    def _work(
        self, pace: Pace, result: Future[T], work: Callable[..., T], *arguments: object
    ) -> None:
        is_wanted = result.set_running_or_notify_cancel()
        try:
            try:
                with pace.applied():
                    pace.step(0)
                    value = work(*arguments)
            finally:
                with self._lock:
                    self._running.remove(pace)
        except BaseException as error:
            if is_wanted:
                is_cancelled = isinstance(error, CancelledError)
                result.set_exception(OverloadedError(SHUTTING_DOWN) if is_cancelled else error)
        else:
            if is_wanted:
                result.set_result(value)
