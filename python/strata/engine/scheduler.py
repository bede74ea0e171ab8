"""The main loop: admit jobs, evaluate one batch, hand out its logits.

Invariants, between steps:
- A task is either waiting or running, until its driver has heard `ended`, exactly once.
- Every running task has tokens pending, and no checkpoint is due where it stands.
- A read-ahead runs alone.
"""

import logging
from bisect import insort
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import count

from strata.engine.admission import Admission, Candidate
from strata.engine.batching import Chunk, compose
from strata.engine.cache import StateCache
from strata.engine.checkpoints import CheckpointPolicy
from strata.engine.job import Job, Reuse
from strata.engine.sequences import LiveSequences
from strata.engine.task import Run, Task
from strata.errors import EngineError, StrataError
from strata.llama.context import Context
from strata.settings import Settings
from strata.store import CheckpointKind
from strata.tokens import Logits

log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self,
        context: Context,
        live: LiveSequences,
        cache: StateCache,
        settings: Settings,
        on_end: Callable[[Job, StrataError | None], None],
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called, on any thread, when it may have stopped being blocked."""
        self._context, self._live, self._cache, self._on_end = context, live, cache, on_end
        self._policy = CheckpointPolicy(cache, settings)
        self._waiting = Admission(cache, live, self._policy, settings.parallel, self._fetched)
        self._wake = wake
        self._arrivals = count(1)
        self._running: list[Run] = []
        # Looking for state takes a pass over the prompt, too much to repeat for every token.
        self._may_admit = False
        self._starting: Task | None = None
        self._batches = 0

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting.jobs or self._waiting.read_aheads)

    @property
    def is_blocked(self) -> bool:
        """Whether all its work waits for state to come from the disk."""
        return self.has_work and not (self._running or self._may_admit)

    @property
    def has_requests(self) -> bool:
        """Work other than read-aheads."""
        return bool(self._waiting.jobs or self.running_jobs)

    @property
    def tasks(self) -> list[Task]:
        return [*(r.task for r in self._running), *self._waiting.jobs, *self._waiting.read_aheads]

    @property
    def running_jobs(self) -> int:
        return sum(not run.task.job.read_ahead for run in tuple(self._running))

    def add(self, task: Task) -> None:
        if task.job.read_ahead and not self._policy.saves(task.job):
            self._on_end(task.job, None)
            return
        task.arrival = next(self._arrivals)
        self._waiting.line_of(task).append(task)
        self._may_admit = True
        if not task.job.read_ahead and self._running and self._running[0].task.job.read_ahead:
            self._park(self._running[0])
        for needless in self._waiting.needless_read_aheads(task, self._running):
            self._dismiss(needless, None)

    def step(self) -> None:
        self._end_cancelled()
        self._admit()
        self._make_room()
        options = self._context.options
        # Flash attention skips the cells that are masked.
        padding_cells = self._live.padding_cells if options.flash_attention == "off" else None
        if chunks := compose(self._running, options.batch_tokens, padding_cells):
            self._evaluate(chunks)

    def end_all(self, error: StrataError, *, keep_state: bool) -> None:
        for run in list(self._running):
            self._end(run, error, keep_state=keep_state)
        for task in self._waiting.jobs + self._waiting.read_aheads:
            self._dismiss(task, error)

    def end_involved(self, error: StrataError) -> None:
        """After a fault in a step. Waiting jobs are spared, unless no other is to blame."""
        starting, self._starting, self._may_admit = self._starting, None, True
        if not (self._running or starting):
            self.end_all(error, keep_state=False)
        for run in list(self._running):
            self._end(run, error, keep_state=False)
        if starting:
            self._dismiss(starting, error)

    def _end_cancelled(self) -> None:
        for run in [run for run in self._running if run.task.job.cancelled]:
            self._end(run, None)
        for task in self._waiting.jobs + self._waiting.read_aheads:
            if task.job.cancelled:
                self._dismiss(task, None)

    def _admit(self) -> None:
        while self._may_admit:
            # First, since a fetch may end at any moment.
            self._may_admit = False
            if candidate := self._waiting.next(self._running):
                self._may_admit = True
                if candidate.needs_room:
                    self._park(self._youngest())
                else:
                    self._start(candidate)

    def _fetched(self) -> None:
        self._may_admit = True
        self._wake()

    def _youngest(self) -> Run:
        return max(self._running, key=lambda run: run.task.arrival)

    def _start(self, candidate: Candidate) -> None:
        task, start, job = candidate.task, candidate.start, candidate.task.job
        self._starting = task
        with ExitStack() as unless_started:
            pin = unless_started.enter_context(self._cache.store.pin(job.scope, task.tokens))
            needs_logits = not job.read_ahead
            resumed = self._cache.resume(job.scope, task.tokens, start, needs_logits=needs_logits)
            self._starting = None
            if resumed is None:
                return
            run = Run(task, resumed.sequence, self._policy.plan(job, start), pin, self._batches)
            unless_started.pop_all()
        self._waiting.line_of(task).remove(task)
        self._running.append(run)
        try:
            if task.began_at is None:
                task.began_at = task.progress = start.position
                job.driver.started(Reuse(start.position, start.held_tokens))
            elif start.position < task.parked_at:
                job.driver.resumed(task.parked_at - start.position)
        except Exception as error:
            self._end(run, _failure(error))
            return
        self._hand_out([run], [resumed.logits])

    def _make_room(self) -> None:
        """Park the youngest jobs until the rest fit. The oldest always does, so it always ends."""
        while not self._live.make_room(sum(run.pending_tokens for run in self._running)):
            self._park(self._youngest())

    def _evaluate(self, chunks: Sequence[Chunk]) -> None:
        spans = [chunk.span() for chunk in chunks]
        if lost := self._live.tidy(sum(len(span.tokens) for span in spans)):
            self._park(next(r for r in self._running if r.sequence is lost), keep_state=False)
            return
        try:
            rows = self._context.decode(spans)
        except EngineError as error:
            log.error("%s", error)
            for chunk in chunks:
                self._end(chunk.run, error, keep_state=False)
            return
        self._batches += 1
        for chunk in chunks:
            self._live.extend(chunk.run.sequence, chunk.run.task.tokens[: chunk.end])
            chunk.run.last_batch = self._batches
        self._hand_out([chunk.run for chunk in chunks], rows)

    def _hand_out(self, runs: Sequence[Run], rows: Sequence[Logits | None]) -> None:
        """Serve every driver before saving anything, so that no token waits for a copy."""
        ended = []
        for run, row in zip(runs, rows, strict=True):
            error = None
            try:
                goes_on = self._drive(run, row)
            except Exception as raised:
                goes_on, error = False, _failure(raised)
            if not goes_on:
                ended.append(run)
                self._announce_end(run, error)
        with ExitStack() as pins:
            # After a fault here, nothing else knows of the runs that have ended.
            for run in ended:
                pins.enter_context(run.pin)
            for run, row in zip(runs, rows, strict=True):
                is_prompt_end = run.position == len(run.task.job.prompt)
                self._policy.take_due(run.sequence, run.stops, row if is_prompt_end else None)
            for run in ended:
                self._put_away(run, keep_state=True)

    def _drive(self, run: Run, row: Logits | None) -> bool:
        """Tell the driver how far it is, and take its next tokens. False if that was all."""
        task, job = run.task, run.task.job
        if not task.is_replying:
            # A job may be waiting for this prefix.
            self._may_admit = True
            if run.position > task.progress:
                task.progress = run.position
                job.driver.progressed(run.position)
        if row is None:
            return run.pending_tokens > 0
        takes_checkpoints = self._policy.takes_checkpoints(job)
        if takes_checkpoints and not task.is_replying:
            run.stops.add(run.position, CheckpointKind.PROMPT_END)
        task.is_replying = True
        step = job.driver.advance(row)
        task.append(step.tokens)
        if takes_checkpoints and step.live_end_after is not None:
            run.stops.add(run.position + step.live_end_after, CheckpointKind.LIVE_END)
        return len(step.tokens) > 0

    def _park(self, run: Run, *, keep_state: bool = True) -> None:
        self._running.remove(run)
        run.task.parked_at = run.position
        insort(self._waiting.line_of(run.task), run.task, key=lambda task: task.arrival)
        self._put_away(run, keep_state=keep_state)

    def _end(self, run: Run, error: StrataError | None, *, keep_state: bool = True) -> None:
        self._announce_end(run, error)
        self._put_away(run, keep_state=keep_state)

    def _announce_end(self, run: Run, error: StrataError | None) -> None:
        self._running.remove(run)
        self._on_end(run.task.job, error)

    def _dismiss(self, task: Task, error: StrataError | None) -> None:
        self._waiting.line_of(task).remove(task)
        self._may_admit = True
        self._on_end(task.job, error)

    def _put_away(self, run: Run, *, keep_state: bool) -> None:
        """Save what the run has evaluated, and leave it live for whoever goes on from it."""
        self._may_admit = True
        with run.pin:
            if keep_state and run.position and self._policy.saves(run.task.job):
                stored = self._cache.save(run.sequence, run.tip_kind)
                self._live.release(run.sequence, stored=stored)
            else:
                self._live.clear(run.sequence)


def _failure(error: Exception) -> StrataError:
    if isinstance(error, StrataError):
        return error
    log.error("a request failed on the engine's thread", exc_info=error)
    return EngineError(f"the reply failed: {error!r}")
