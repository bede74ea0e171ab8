"""The main loop: admit jobs, evaluate one batch, hand out its logits.

Invariants, between steps:
- A task is either waiting or running, until its driver has heard `ended`, exactly once.
- Every running task has tokens pending, and no checkpoint is due where it stands.
- A read-ahead runs alone.
- No sequence holds a drafted token that was not sampled.
"""

import logging
from bisect import insort
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import count

from strata.engine.admission import Admission, Candidate
from strata.engine.batching import Chunk
from strata.engine.job import Job, Reuse
from strata.engine.passes import Outcome, Passes
from strata.engine.state.cache import StateCache
from strata.engine.state.checkpoints import CheckpointPolicy
from strata.engine.state.sequences import LiveSequences
from strata.engine.task import Run, Task
from strata.errors import EngineError, StrataError
from strata.llama.batch import Embedded
from strata.settings import Settings
from strata.store import CheckpointKind
from strata.tokens import Logits, Step

log = logging.getLogger(__name__)


class Scheduler:
    def __init__(
        self,
        passes: Passes,
        live: LiveSequences,
        cache: StateCache,
        settings: Settings,
        on_end: Callable[[Job, StrataError | None], None],
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called, on any thread, when it may have stopped being blocked."""
        self._passes, self._live, self._cache, self._on_end = passes, live, cache, on_end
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
        """Whether all its work waits for the disk or the encoder."""
        can_run = any(not run.task.encoding.is_waiting for run in self._running)
        return self.has_work and not (can_run or self._may_admit)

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
        parts = self._encoded_images()
        if chunks := self._passes.plan(self._running, parts):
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
        self._hand_out([Outcome(run, run.position, resumed.logits)])

    def _make_room(self) -> None:
        """Park the youngest jobs until the rest fit. The oldest always does, so it always ends."""
        while not self._live.make_room(sum(run.pending_tokens for run in self._running)):
            self._park(self._youngest())

    def _encoded_images(self) -> dict[Run, Embedded]:
        parts = {}
        for run in [run for run in self._running if run.image]:
            try:
                ids = run.task.tokens[run.task.slices.edge_before(run.position) :]
                if part := run.task.encoding.part(ids, self._wake):
                    parts[run] = part
            except Exception as error:
                self._end(run, _failure(error))
        return parts

    def _evaluate(self, chunks: Sequence[Chunk]) -> None:
        if lost := self._live.tidy(sum(chunk.tokens for chunk in chunks)):
            self._park(next(r for r in self._running if r.sequence is lost), keep_state=False)
            return
        with self._passes.drafting(chunks):
            try:
                outcomes = self._passes.evaluate(chunks)
            except EngineError as error:
                log.error("%s", error)
                for chunk in chunks:
                    self._end(chunk.run, error, keep_state=False)
                return
            self._batches += 1
            for chunk in chunks:
                chunk.run.last_batch = self._batches
            self._hand_out(outcomes)

    def _hand_out(self, outcomes: Sequence[Outcome]) -> None:
        """Serve every driver before saving anything, so that no token waits for a copy."""
        ended = []
        with ExitStack() as pins:
            for outcome in outcomes:
                run, error = outcome.run, None
                try:
                    goes_on = self._drive(outcome)
                except Exception as raised:
                    goes_on, error = False, _failure(raised)
                if not goes_on:
                    # After a fault below, nothing else knows of the runs that have ended.
                    pins.enter_context(run.pin)
                    ended.append(run)
                    self._announce_end(run, error)
            # All of them first: saving one may take cells that another's draft has put out of
            # its window.
            for outcome in outcomes:
                self._passes.settle(outcome)
            for outcome in outcomes:
                run = outcome.run
                is_prompt_end = run.position == len(run.task.job.prompt)
                self._policy.take_due(
                    run.sequence, run.stops, outcome.row if is_prompt_end else None
                )
            for run in ended:
                self._put_away(run, keep_state=self._catch_up(run))

    def _drive(self, outcome: Outcome) -> bool:
        """Tell the driver how far it is, and take its next tokens. False if that was all."""
        run = outcome.run
        task, job = run.task, run.task.job
        if not task.is_replying:
            # A job may be waiting for this prefix.
            self._may_admit = True
            if run.position > task.progress:
                task.progress = run.position
                job.driver.progressed(run.position)
        if outcome.row is None:
            return run.pending_tokens > 0
        if self._policy.takes_checkpoints(job) and not task.is_replying:
            run.stops.add(run.position, CheckpointKind.PROMPT_END)
        task.is_replying = True
        step = self._advance(run, outcome.row)
        for token, row in outcome.draft:
            # A checkpoint needs the state at its own position, so a draft stops short of one.
            if row is None or list(step.tokens) != [token] or run.stops.positions():
                break
            self._passes.accept(outcome)
            step = self._advance(run, row)
        if outcome.draft:
            job.driver.drafted(len(outcome.draft), outcome.accepted)
        return len(step.tokens) > 0

    def _advance(self, run: Run, row: Logits) -> Step:
        step = run.task.job.driver.advance(row)
        run.task.append(step.tokens)
        if step.live_end_after is not None and self._policy.takes_checkpoints(run.task.job):
            run.stops.add(run.position + step.live_end_after, CheckpointKind.LIVE_END)
        return step

    def _catch_up(self, run: Run) -> bool:
        """Evaluate again what went back with a draft, for the next round. False on a failure."""
        try:
            while run.position < run.reached and self._policy.saves(run.task.job):
                self._passes.evaluate([Chunk(run, run.stops.next(run.reached))])
                self._policy.take_due(run.sequence, run.stops)
        except EngineError as error:
            log.error("%s", error)
            return False
        return True

    def _park(self, run: Run, *, keep_state: bool = True) -> None:
        self._running.remove(run)
        run.task.parked_at = run.position
        insort(self._waiting.line_of(run.task), run.task, key=lambda task: task.arrival)
        self._put_away(run, keep_state=keep_state)

    def _end(self, run: Run, error: StrataError | None, *, keep_state: bool = True) -> None:
        self._announce_end(run, error)
        self._put_away(run, keep_state=keep_state and self._catch_up(run))

    def _announce_end(self, run: Run, error: StrataError | None) -> None:
        self._running.remove(run)
        run.task.encoding.is_wanted = False
        self._on_end(run.task.job, error)
        if run.task.source:
            run.task.source.end(run.task.tokens)

    def _dismiss(self, task: Task, error: StrataError | None) -> None:
        self._waiting.line_of(task).remove(task)
        self._may_admit, task.encoding.is_wanted = True, False
        self._on_end(task.job, error)

    def _put_away(self, run: Run, *, keep_state: bool) -> None:
        """Save what the run has evaluated, and leave it live for whoever goes on from it."""
        self._may_admit = True
        with run.pin:
            # No state ends inside an image, and only attention can go back to its start.
            if keep_state and (edge := run.task.slices.edge_before(run.position)) < run.position:
                keep_state = not self._cache.has_checkpoints
                self._live.truncate(run.sequence, edge if keep_state else 0)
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
