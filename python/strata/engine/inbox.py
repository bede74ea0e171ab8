"""What other threads share with the engine's: its orders, and the count of open requests."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from strata.engine.job import Job
from strata.errors import SHUTTING_DOWN, TOO_MANY_WAITING, OverloadedError, StrataError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Errand:
    """Work on the state that only the engine's thread may do, between two batches."""

    work: Callable[[], None]
    done: Future[None] = field(default_factory=Future)


class Inbox:
    def __init__(self, max_requests: int) -> None:
        self.max_requests = max_requests
        # Guards changes to the four fields below. Never held while a driver is called, which may
        # submit a job. Only the engine's thread takes orders out, and needs no lock for that.
        self._changed = threading.Condition()
        self.orders: deque[Job | Errand] = deque()
        self.requests = 0
        self.is_closed = False
        self._is_idle = True

    def put(self, order: Job | Errand) -> None:
        with self._changed:
            if self.is_closed:
                raise OverloadedError(SHUTTING_DOWN)
            if isinstance(order, Job) and not order.read_ahead:
                if self.requests >= self.max_requests:
                    raise OverloadedError(TOO_MANY_WAITING)
                self.requests += 1
            self.orders.append(order)
            self._is_idle = False
            self._changed.notify_all()

    def finish(self, job: Job, error: StrataError | None) -> None:
        """Tell the job's driver of its end, unless it has heard already."""
        if job.has_ended:
            return
        job.has_ended, job.encoding.is_wanted = True, False
        if not job.read_ahead:
            with self._changed:
                self.requests -= 1
        try:
            job.driver.ended(error)
        except Exception:
            log.exception("a request failed as it ended")

    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            self._changed.notify_all()

    def wait(self, seconds: float | None, or_until: Callable[[], bool] = lambda: False) -> bool:
        """Until there is an order, or it is closed. False if the time ran out first."""
        with self._changed:
            return self._changed.wait_for(
                lambda: bool(self.orders) or self.is_closed or or_until(), seconds
            )

    def wake(self) -> None:
        """Have `wait` ask its `or_until` again."""
        with self._changed:
            self._changed.notify_all()

    def note_idle(self) -> None:
        with self._changed:
            self._is_idle = not self.orders
            self._changed.notify_all()

    def wait_idle(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_idle)
