"""The thread that owns the llama.cpp context, and the door to it from all others."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from strata.engine.drafts.planner import DraftPlanner
from strata.engine.job import Job
from strata.engine.passes import Passes
from strata.engine.scheduler import Scheduler
from strata.engine.setup.projector import open_projector
from strata.engine.setup.sizing import sized
from strata.engine.setup.startup import open_memory, reuses_state, state_fingerprint
from strata.engine.state.cache import StateCache
from strata.engine.state.sequences import LiveSequences
from strata.errors import SHUTTING_DOWN, TOO_MANY_WAITING, EngineError, OverloadedError, StrataError
from strata.llama.model import Model
from strata.llama.usage import mapped_bytes
from strata.monitor.stats import EngineStats
from strata.settings import Settings
from strata.store import StateStore
from strata.system import machine

log = logging.getLogger(__name__)

IDLE_SECONDS = 5.0
# Most tools return within this, and their round would wait for a read-ahead's batch to end.
TOOL_SECONDS = 1.0


class Engine:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._context_tokens = model.context_tokens
        self._max_jobs = settings.parallel + settings.max_queue
        # OpenMP keeps a team for each living thread that has decoded. With more such threads than
        # cores it stops spinning at barriers, which slows every batch. So this one must end.
        with ThreadPoolExecutor(1, "strata-start-up") as starter:
            self.memory = memory = starter.submit(open_memory, model, settings).result()
        try:
            piece_tokens = memory.context.options.computed_tokens
            self.projector = open_projector(model.weights, settings, piece_tokens)
        except BaseException:
            memory.close()
            raise
        free_bytes = machine.free_bytes()
        if "mlock" not in settings.load_mode:
            # Weights that are mapped from their file mostly still count as free.
            free_bytes = max(free_bytes - mapped_bytes(model.weights.log_lines), free_bytes // 4)
        settings = sized(settings, free_bytes, memory.checkpoint_bytes, model.context_tokens)
        self.settings = settings
        fingerprint = state_fingerprint(model, memory, settings)
        self._store = StateStore(memory.layout, fingerprint, settings)
        reuses = reuses_state(settings)
        self._live = live = LiveSequences(memory, model.context_tokens, may_move=reuses)
        cache = StateCache(memory, live, self._store, enabled=reuses)
        planner = DraftPlanner(memory, live, on_gpu=model.weights.is_all_on_gpu)
        passes = Passes(memory, live, planner)
        self._scheduler = Scheduler(passes, live, cache, settings, self._end, self._wake)

        self._round_due_by = 0.0
        # Its thread ended of a fault, so this process can serve nothing more.
        self.has_died = False

        # Guards the four fields below. Never held while a driver is called, which may submit.
        self._changed = threading.Condition()
        self._inbox: list[Job] = []
        self._jobs = 0
        self._is_idle = True
        self._is_closing = False
        self._thread = threading.Thread(target=self._serve, name="strata-engine", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        job.enter(self._context_tokens)
        with self._changed:
            if self._is_closing:
                raise OverloadedError(SHUTTING_DOWN)
            if not job.read_ahead:
                if self._jobs >= self._max_jobs:
                    raise OverloadedError(TOO_MANY_WAITING)
                self._jobs += 1
            self._inbox.append(job)
            self._is_idle = False
            self._changed.notify_all()

    def room(self) -> int:
        """How many more requests it would take."""
        return self._max_jobs - self._jobs

    def cancel(self, job: Job) -> None:
        """End the job before the next batch. What it has read is kept."""
        job.cancelled = True

    def wait_idle(self) -> None:
        """Block until no job is queued or running, and the last one's state is saved."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_idle)

    def stats(self) -> EngineStats:
        running = self._scheduler.running_jobs
        return EngineStats(max(self._jobs - running, 0), running, self._store.stats())

    def close(self) -> None:
        """End every job, save its state and write the store to disk."""
        with self._changed:
            self._is_closing = True
            self._changed.notify_all()
        self._thread.join()

    def _serve(self) -> None:
        try:
            while self._wait_for_work():
                self._work()
            self._take_inbox()
            self._scheduler.end_all(OverloadedError(SHUTTING_DOWN), keep_state=True)
        except BaseException:
            log.exception("the engine's thread has died")
            self._abandon()
        finally:
            self._store.close()
            self.memory.close()
            if self.projector:
                self.projector.close()
            with self._changed:
                self._is_idle = self._is_closing = True
                self._changed.notify_all()

    def _abandon(self) -> None:
        """Tell every job to try again. Neither the scheduler nor llama.cpp can be trusted now."""
        with self._changed:
            self.has_died = self._is_closing = True
            jobs = [*self._inbox, *self._scheduler.jobs]
        for job in jobs:
            self._end(job, OverloadedError("the engine has stopped"))

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _wait_for_work(self) -> bool:
        """False once the engine is closing."""
        if not self._wait(IDLE_SECONDS):
            self._store.idle()
            self._wait(None)
            self._store.busy()
        return not self._is_closing

    def _wait(self, seconds: float | None) -> bool:
        with self._changed:
            if not self._inbox:
                self._is_idle = True
                self._changed.notify_all()
            return self._changed.wait_for(lambda: bool(self._inbox) or self._is_closing, seconds)

    def _work(self) -> None:
        while not self._is_closing and (self._inbox or self._scheduler.has_work):
            try:
                self._take_inbox()
                if self._scheduler.has_requests or not self._a_round_arrives():
                    self._scheduler.step()
                if self._scheduler.is_blocked:
                    self._wait_while_blocked()
            except Exception as error:
                # Nothing is known about what is live now, so start again from the store.
                log.exception("the engine failed")
                self._scheduler.end_involved(EngineError(f"the engine failed: {error!r}"))
                self._live.clear_all()
            if fault := self.memory.fault:
                # A back end stays broken, so only a new process can go on.
                raise EngineError(f"the device failed: {fault}")

    def _wait_while_blocked(self) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: bool(self._inbox) or self._is_closing or not self._scheduler.is_blocked
            )

    def _a_round_arrives(self) -> bool:
        """Keep the model free while a tool is likely to return."""
        with self._changed:
            seconds = self._round_due_by - time.monotonic() if self._scheduler.has_work else 0
            return self._changed.wait_for(lambda: bool(self._inbox) or self._is_closing, seconds)

    def _take_inbox(self) -> None:
        while self._inbox:
            with self._changed:
                job = self._inbox.pop(0)
            self._scheduler.add(job)

    def _end(self, job: Job, error: StrataError | None) -> None:
        if not job.read_ahead:
            with self._changed:
                self._jobs -= 1
        try:
            job.driver.ended(error)
        except Exception:
            log.exception("a request failed as it ended")
        if not job.read_ahead:
            self._round_due_by = time.monotonic() + TOOL_SECONDS * job.driver.made_calls
