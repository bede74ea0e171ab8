"""Which models are loaded. All of it runs on the event loop.

Loads take turns, in the order of their first requests. A load makes room by stopping the least
recently used idle model. If all are busy, one takes no new requests until its replies have ended.
A request that waits for a load counts as a user of that model, so it is served before the model can
be stopped again. So every model makes progress.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from time import monotonic

from msgspec.structs import replace

from strata.api.models import Card, Status
from strata.errors import (
    SHUTTING_DOWN,
    TOO_MANY_WAITING,
    InvalidRequestError,
    OverloadedError,
    StartupError,
    StrataError,
)
from strata.router.messages import Entry, Loaded
from strata.router.relay import Monitors
from strata.router.worker import Worker
from strata.router.workers import Workers
from strata.settings import Settings
from strata.store import Budgets
from strata.system.children import FILE_CHANGED

log = logging.getLogger(__name__)

# A new worker's imports would slow the first request after a load.
_SPARE_AFTER_SECONDS = 1.0


class _UnwantedError(StrataError):
    """The load was given up."""


@dataclass(eq=False)
class Model:
    entry: Entry
    status: Status = "unloaded"
    # Why its last worker failed.
    error: str | None = None
    # What its last worker reported.
    loaded: Loaded | None = None
    # Its entry has changed since.
    is_outdated: bool = False
    run: "Run | None" = None
    used_at: float = 0.0

    @property
    def id(self) -> str:
        return self.entry.card.id

    @property
    def card(self) -> Card:
        card = self.loaded.card if self.loaded and not self.is_outdated else self.entry.card
        memory = card.memory_bytes if self.status == "loaded" else {}
        is_given_up = self.run and not (self.run.is_wanted or self.run.has_room)
        status = "unloaded" if is_given_up else self.status
        return replace(card, status=status, error=self.error or card.error, memory_bytes=memory)


@dataclass(eq=False)
class Run:
    """One worker's life."""

    model: Model
    may_evict: bool
    # It is wanted even without a user.
    was_asked_for: bool = False
    users: int = 0
    worker: Worker | None = None
    # From then on its load is not given up.
    has_room: bool = False
    is_ready: bool = False
    # It takes no new users.
    is_draining: bool = False
    # The model's status once it has stopped, which it does when it has no user left.
    stops_as: Status | None = None
    starts_again: bool = False
    # For those who waited for it in vain.
    failure: StartupError | None = None
    has_ended: bool = False

    @property
    def is_wanted(self) -> bool:
        return bool(self.users or (self.was_asked_for and not self.stops_as))


class Pool:
    def __init__(
        self, settings: Settings, workers: Workers, budgets: Budgets, monitors: Monitors
    ) -> None:
        self._settings, self._workers = settings, workers
        self._budgets, self._monitors = budgets, monitors
        self.runs: dict[Run, asyncio.Task[None]] = {}
        self.is_stopping = False
        self._turn, self._changed = asyncio.Lock(), asyncio.Event()
        self._waiting, self._loaded_at = 0, 0.0

    @asynccontextmanager
    async def use(self, model: Model, *, may_load: bool = True) -> AsyncIterator[Run]:
        """Loads the model if need be, and keeps it until the end."""
        if self._waiting >= self._settings.max_queue and not _is_open(model.run):
            raise OverloadedError(TOO_MANY_WAITING)
        await self._wait(lambda: not (model.run and model.run.is_draining))
        if not (model.run or may_load or model.status == "sleeping"):
            message = f"the model {model.id!r} is not loaded: POST it to /models/load"
            raise InvalidRequestError(message, "model")
        run = model.run or self._start(model, may_evict=True)
        run.users, run.may_evict = run.users + 1, True
        try:
            await self._wait(lambda: run.is_ready or run.failure is not None)
            if run.failure:
                raise StartupError(*run.failure.args)
            yield run
        finally:
            run.users, model.used_at = run.users - 1, monotonic()
            self.notify()

    def load(self, model: Model, *, may_evict: bool = True) -> None:
        """In its turn, and after the end of a worker that is stopping."""
        run = model.run or self._start(model, may_evict=may_evict)
        run.starts_again = run.stops_as is not None
        run.was_asked_for, model.used_at = True, monotonic()
        run.may_evict |= may_evict

    def unload(self, run: Run, reason: str, status: Status = "unloaded") -> None:
        """As soon as its replies have ended."""
        if not run.stops_as:
            log.info("unloading %s: %s", run.model.id, reason)
            run.stops_as, run.is_draining = status, True
            if run.worker and not (run.is_ready or run.users):
                run.worker.process.kill()
            self.notify()

    def tick(self) -> None:
        now = monotonic()
        for run in self.runs:
            limit, is_idle = run.model.entry.sleep_idle_seconds, run.is_ready and not run.users
            if limit is not None and is_idle and now - run.model.used_at > limit:
                self.unload(run, f"idle for {limit:g} s", "sleeping")
        if not self._turn.locked() and now - self._loaded_at > _SPARE_AFTER_SECONDS:
            self._workers.prepare()

    async def close(self) -> None:
        self.is_stopping = True
        for run in self.runs:
            if run.worker and not run.is_ready:
                run.worker.process.kill()
        self.notify()
        await asyncio.gather(*self.runs.values())

    async def until(self, condition: Callable[[], bool]) -> None:
        """Or until the server stops."""
        while not (condition() or self.is_stopping):
            await self._changed.wait()

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _wait(self, condition: Callable[[], bool]) -> None:
        self._waiting += 1
        try:
            await self.until(condition)
        finally:
            self._waiting -= 1
        if self.is_stopping:
            raise OverloadedError(SHUTTING_DOWN)

    def _start(self, model: Model, *, may_evict: bool) -> Run:
        if model.entry.options is None:
            raise _failure(model, model.card.error)
        model.run = run = Run(model, may_evict)
        model.status, model.error = "loading", None
        self.runs[run] = asyncio.create_task(self._live(run))
        self.notify()
        return run

    async def _live(self, run: Run) -> None:
        model, reason = run.model, "the model was unloaded"
        try:
            await self.until(lambda: not (model.entry.needs_download and run.is_wanted))
            async with self._turn:
                worker = await self._load(run)
            ended = asyncio.wrap_future(worker.ended)
            ended.add_done_callback(lambda _: self.notify())
            await self.until(lambda: ended.done() or bool(run.stops_as and not run.users))
            if ended.done() and ended.result() != FILE_CHANGED and not self.is_stopping:
                raise StartupError(worker.fate)
        except StrataError as error:
            is_called_off = (run.stops_as and not run.users) or self.is_stopping
            if not (isinstance(error, _UnwantedError) or is_called_off):
                reason = model.error = str(error)
                log.error("%s failed: %s", model.id, error)
        finally:
            run.is_draining, run.failure = True, _failure(model, reason)
            if run.worker:
                self.notify()
                await run.worker.stop(has_state=run.is_ready)
            await asyncio.to_thread(self._budgets.leave, model.id)
            self._monitors.ended(model.id, reason)
            model.run, model.status, run.has_ended = None, run.stops_as or "unloaded", True
            del self.runs[run]
            if run.starts_again and model.entry.options and not self.is_stopping:
                self.load(model)
            self.notify()

    async def _load(self, run: Run) -> Worker:
        model = run.model
        self._go_on(run)
        if (entry := model.entry).options is None:
            raise StartupError(entry.card.error)
        run.worker = worker = self._workers.take()
        # First, so that a model whose file is gone costs no other its place.
        await worker.ask("find", entry)
        most = self._settings.routing.models_max
        while others := self._others():
            is_full = 0 < most <= len(others)
            if not is_full and await worker.ask("fits", _reports(others)):
                break
            await self._evict_one(run)
        self._go_on(run)
        run.has_room = True
        model.loaded = await worker.ask("load", _reports(self._others()))
        run.is_ready, model.status, model.is_outdated = True, "loaded", model.entry != entry
        model.used_at = self._loaded_at = monotonic()
        log.info("loaded %s", model.id)
        self.notify()
        return worker

    def _go_on(self, run: Run) -> None:
        if self.is_stopping or not run.is_wanted:
            raise _UnwantedError

    def _others(self) -> list[Run]:
        return [run for run in self.runs if run.is_ready]

    async def _evict_one(self, run: Run) -> None:
        def victim() -> Run:
            return min(others, key=lambda one: (one.users > 0, not one.stops_as, one.model.used_at))

        if not run.may_evict:
            log.info("%s will be loaded on demand, since there is no room now", run.model.id)
            raise _UnwantedError
        if not (others := self._others()):
            return
        drained = victim()
        drained.is_draining = True
        await self.until(lambda: not (victim().users and run.is_wanted))
        drained.is_draining = bool(drained.stops_as or drained.failure)
        self.notify()
        self._go_on(run)
        self.unload(chosen := victim(), f"{run.model.id} needs the room")
        await self.until(lambda: chosen.has_ended)
        self._go_on(run)


def _failure(model: Model, reason: str | None) -> StartupError:
    return StartupError(f"the model {model.id!r} cannot be loaded: {reason}")


def _is_open(run: Run | None) -> bool:
    return bool(run and run.is_ready and not run.is_draining)


def _reports(runs: list[Run]) -> list[Loaded]:
    return [run.model.loaded for run in runs if run.model.loaded]
