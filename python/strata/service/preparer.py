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
        self._room, self._lane = room, SlowLane()
        self._running: set[Pace] = set()

    async def run(self, work: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        if len(self._running) >= self._room():
            raise OverloadedError(TOO_MANY_WAITING)
        pace, result = Pace(self._lane), Future[T]()
        result.set_running_or_notify_cancel()
        # Not a `ThreadPoolExecutor`: the exit would wait for a step that cannot be interrupted.
        given = pace, result, work, *arguments
        threading.Thread(None, _work, "strata-prepare", given, daemon=True).start()
        self._running.add(pace)
        result.add_done_callback(lambda _: self._running.remove(pace))
        try:
            return await asyncio.wrap_future(result)
        finally:
            pace.cancel()

    def close(self) -> None:
        self._lane.close()


def _work(pace: Pace, result: Future[T], work: Callable[..., T], *arguments: object) -> None:
    try:
        with pace.applied():
            pace.step(0)
            result.set_result(work(*arguments))
    except CancelledError:
        result.set_exception(OverloadedError(SHUTTING_DOWN))
    except BaseException as error:
        result.set_exception(error)
