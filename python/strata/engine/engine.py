"""The thread that owns the llama.cpp context, and the door to it from all others."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from strata.engine.drafts.planner import DraftPlanner
from strata.engine.drafts.sources import Sources
from strata.engine.inbox import Errand, Inbox
from strata.engine.job import Job
from strata.engine.passes import Passes
from strata.engine.scheduler import Scheduler
from strata.engine.setup.projector import open_projector
from strata.engine.setup.sizing import sized
from strata.engine.setup.startup import open_memory, reuses_state, state_fingerprint
from strata.engine.state.cache import StateCache
from strata.engine.state.sequences import LiveSequences
from strata.errors import SHUTTING_DOWN, EngineError, OverloadedError, StrataError
from strata.images.ids import Slices
from strata.llama.devices import HOST
from strata.llama.model import Model
from strata.llama.usage import mapped_bytes
from strata.monitor.stats import EngineStats
from strata.settings import MIB, Settings
from strata.store import Budgets, StateStore
from strata.system import machine
from strata.tokens import Tokens

log = logging.getLogger(__name__)

IDLE_SECONDS = 5.0


class Engine:
    def __init__(self, model: Model, settings: Settings, shared: Budgets | None = None) -> None:
        self._context_tokens = model.context_tokens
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
        # Weights that are mapped from their file mostly still count as free.
        unseen_bytes = settings.unseen_bytes.get(HOST, 0)
        if "mlock" not in settings.load_mode:
            unseen_bytes += mapped_bytes(model.weights.log_lines)
        free_bytes = max(free_bytes - unseen_bytes, free_bytes // 4)
        if shared:
            free_bytes += shared.usage().ram_bytes
        settings = sized(settings, free_bytes, memory.checkpoint_bytes, model.context_tokens)
        self.settings = settings
        fingerprint = state_fingerprint(model, memory, settings)
        offer_bytes = max((settings.cache_ram_mib or 0) * MIB, free_bytes // 2)
        self._store = StateStore(memory.layout, fingerprint, settings, shared, offer_bytes)
        reuses = reuses_state(settings)
        self._live = live = LiveSequences(memory, model.context_tokens, may_move=reuses)
        cache = StateCache(memory, live, self._store, enabled=reuses)
        sources = Sources(model.vocabulary.end_tokens)
        self._planner = DraftPlanner(memory, live, sources, on_gpu=model.weights.is_all_on_gpu)
        passes = Passes(memory, live, self._planner)
        self._clock = passes.clock
        self._inbox = Inbox(settings.parallel + settings.max_queue)
        self._scheduler = Scheduler(passes, live, cache, self._inbox, settings)
        # Its thread ended of a fault, so this process can serve nothing more.
        self.has_died = False
        self._thread = threading.Thread(target=self._run, name="strata-engine", daemon=True)
        self._thread.start()
        if shared:
            threading.Thread(None, self._give_way, "strata-budgets", (shared,), daemon=True).start()

    def submit(self, job: Job) -> None:
        job.enter(self._context_tokens)
        self._inbox.put(job)

    def room(self) -> int:
        """How many more requests it would take."""
        return self._inbox.max_requests - self._inbox.requests

    def cancel(self, job: Job) -> None:
        """End the job before the next batch. What it has evaluated is kept."""
        job.cancelled = True

    def forget(
        self,
        scope: bytes,
        tokens: Tokens,
        keep_tokens: int,
        is_kept: Callable[[Tokens], bool] = lambda path: False,
    ) -> None:
        """Remove all state that goes beyond `keep_tokens` of `tokens`, and block until it is gone.

        That is every path that begins so, also one that parts from `tokens` later. A request in
        progress keeps its own state. `is_kept` is for `purge`. Not for the engine's thread.
        """
        if keep_tokens >= len(tokens):
            return
        self._do(lambda: self._drop(scope, tokens[: Slices(tokens).edge_before(keep_tokens) + 1]))
        self.purge(scope, is_kept)

    def forget_scope(self, scope: bytes, is_kept: Callable[[Tokens], bool]) -> None:
        """Drop the scope's state apart from those paths, where a turn's tokens are not known."""
        self._do(lambda: self._drop(scope, np.empty(0, np.int32)))
        unwanted = self._store.unwanted(scope, is_kept)
        self._do(lambda: self._store.drop(unwanted))

    def purge(self, scope: bytes, is_kept: Callable[[Tokens], bool]) -> None:
        """The same for the files of other models and settings, and those that are left over."""
        try:
            self._store.purge(scope, is_kept)
        except OSError as error:
            raise EngineError(f"cached state could not be deleted: {error.strerror}") from error

    def wait_idle(self) -> None:
        """Block until no job is queued or running, and the last one's state is saved."""
        self._inbox.wait_idle()

    def stats(self) -> EngineStats:
        running, clock = self._scheduler.running_requests, self._clock
        return EngineStats(
            max(self._inbox.requests - running, 0),
            running,
            self._store.stats(),
            passes=clock.passes,
            reused_passes=clock.reused_passes,
            decode_passes=clock.decode_passes,
            own_seconds=clock.own_seconds,
        )

    def close(self) -> None:
        """End every job, save its state and write the store to disk."""
        self._inbox.close()
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._inbox.is_closed:
                if self._inbox.orders or self._scheduler.has_work:
                    self._work()
                else:
                    self._rest()
            self._take_orders()
            self._scheduler.end_all(OverloadedError(SHUTTING_DOWN), keep_state=True)
        except BaseException:
            log.exception("the engine's thread has died")
            self._abandon()
        finally:
            self._store.close()
            self.memory.close()
            if self.projector:
                self.projector.close()
            self._inbox.note_idle()

    def _work(self) -> None:
        try:
            self._take_orders()
            self._scheduler.step()
        except Exception as error:
            # Nothing is known about what is live now, so start again from the store.
            log.exception("the engine failed")
            self._scheduler.end_involved(EngineError(f"the engine failed: {error!r}"))
            self._live.clear_all()
        if fault := self.memory.fault:
            # A back end stays broken, so only a new process can go on.
            raise EngineError(f"the device failed: {fault}")

    def _rest(self) -> None:
        self._inbox.note_idle()
        if not self._inbox.wait(IDLE_SECONDS):
            self._store.idle()
            self._inbox.wait(None)
            self._store.busy()

    def _take_orders(self) -> None:
        while self._inbox.orders:
            order = self._inbox.orders.popleft()
            if isinstance(order, Job):
                self._scheduler.add(order)
            else:
                self._run_errand(order)

    def _do(self, work: Callable[[], None]) -> None:
        self._inbox.put(errand := Errand(work))
        errand.done.result()

    def _run_errand(self, errand: Errand) -> None:
        try:
            errand.work()
        except BaseException as error:
            errand.done.set_exception(EngineError(f"the engine failed: {error!r}"))
            raise
        errand.done.set_result(None)

    def _drop(self, scope: bytes, tokens: Tokens) -> None:
        self._scheduler.forget(scope, tokens)
        self._planner.forget(scope)

    def _give_way(self, shared: Budgets) -> None:
        # This ends with the engine, or with the router.
        with suppress(StrataError, EOFError, OSError):
            while shared.wait_until_due(self.settings.alias):
                self._do(self._store.give_way)

    def _abandon(self) -> None:
        """Tell everyone to try again. Neither the scheduler nor llama.cpp can be trusted now."""
        self.has_died = True
        self._inbox.close()
        for order in [*self._inbox.orders, *self._scheduler.jobs]:
            error = OverloadedError("the engine has stopped")
            if isinstance(order, Job):
                self._inbox.finish(order, error)
            else:
                order.done.set_exception(error)
        self._inbox.orders.clear()
