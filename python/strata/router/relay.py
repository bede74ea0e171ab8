"""A model's monitor lives in the router, so that its rows and counters outlast a swap.

The worker notes each call with its time, and the router makes them again.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from strata.monitor import Monitor
from strata.monitor.stats import EngineStats

Call = tuple[float, str, tuple[Any, ...], dict[str, Any]]

_SEND_SECONDS = 0.2
# The client hears of these next, and may then look for them.
_URGENT = ("finished", "failed", "refused", "forget")


class Monitors:
    """The router's end. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._now = 0.0
        self.by_model: dict[str, Monitor] = {}
        # Of the models that are loaded.
        self.stats: dict[str, EngineStats] = {}

    def of(self, model: str) -> Monitor:
        with self._lock:
            if model not in self.by_model:
                self.by_model[model] = Monitor(lambda: self._now, model)
            return self.by_model[model]

    def replay(self, model: str, calls: Sequence[Call], stats: EngineStats | None) -> None:
        monitor = self.of(model)
        with self._lock:
            if stats:
                self.stats[model] = stats
            for self._now, name, arguments, named in calls:
                # A response may have been deleted through another model than the one that made it.
                for each in self.by_model.values() if name == "forget" else [monitor]:
                    getattr(each, name)(*arguments, **named)

    def ended(self, model: str, reason: str) -> None:
        """Its worker has."""
        self.replay(model, [(time.monotonic(), "fail_all", (reason,), {})], None)
        self.stats.pop(model, None)


class Relay:
    """The worker's end, in place of a `Monitor` that is only written to."""

    def __init__(self, model: str, monitors: Monitors) -> None:
        self.model, self._monitors = model, monitors
        self.stats: Callable[[], EngineStats | None] = lambda: None
        self._sent_stats: EngineStats | None = None
        self._calls: deque[Call] = deque()
        self._lock = threading.Lock()
        threading.Thread(None, self._keep_sending, "strata-relay", daemon=True).start()

    def __getattr__(self, name: str) -> Callable[..., None]:
        def note(*arguments: Any, **named: Any) -> None:
            self._calls.append((time.monotonic(), name, arguments, named))
            if name in _URGENT:
                self.send()

        return note

    def send(self) -> None:
        with self._lock:
            calls = [self._calls.popleft() for _ in range(len(self._calls))]
            if (stats := self.stats()) != self._sent_stats or calls:
                self._monitors.replay(self.model, calls, stats)
                self._sent_stats = stats

    def _keep_sending(self) -> None:
        # Without the router, this process is about to end.
        with suppress(EOFError, OSError):
            while True:
                time.sleep(_SEND_SECONDS)
                self.send()
