"""The main loop: admit jobs, evaluate one batch, hand out its logits.

Invariants, between steps:
- A job is either waiting or running, until its driver has heard `ended`, exactly once.
- Every running job has tokens pending, and no checkpoint is due where it stands.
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
from strata.engine.slot import Slot
from strata.engine.state.cache import StateCache
from strata.engine.state.checkpoints import CheckpointPolicy
from strata.engine.state.sequences import LiveSequences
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
        self._running: list[Slot] = []
        # Looking for state takes a pass over the prompt, too much to repeat for every token.
        self._may_admit = False
        self._starting: Job | None = None
        self._batches = 0

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting.jobs or self._waiting.read_aheads)

    @property
    def is_blocked(self) -> bool:
        """Whether all its work waits for the disk or the encoder."""
        can_run = any(not slot.job.encoding.is_waiting for slot in self._running)
        return self.has_work and not (can_run or self._may_admit)

    @property
    def has_requests(self) -> bool:
        """Work other than read-aheads."""
        return bool(self._waiting.jobs or self.running_jobs)

    @property
    def jobs(self) -> list[Job]:
        return [*(r.job for r in self._running), *self._waiting.jobs, *self._waiting.read_aheads]

    @property
    def running_jobs(self) -> int:
        return sum(not slot.job.read_ahead for slot in tuple(self._running))

    def add(self, job: Job) -> None:
        if job.read_ahead and not self._policy.saves(job):
            self._on_end(job, None)
            return
        job.arrival = next(self._arrivals)
        self._waiting.line_of(job).append(job)
        self._may_admit = True
        if not job.read_ahead and self._running and self._running[0].job.read_ahead:
            self._preempt(self._running[0])
        for needless in self._waiting.needless_read_aheads(job, self._running):
            self._dismiss(needless, None)

    def step(self) -> None:
        self._end_cancelled()
        self._admit()
        self._make_room()
        parts = self._encoded_images()
        if chunks := self._passes.plan(self._running, parts):
            self._evaluate(chunks)

    def end_all(self, error: StrataError, *, keep_state: bool) -> None:
        for slot in list(self._running):
            self._end(slot, error, keep_state=keep_state)
        for job in self._waiting.jobs + self._waiting.read_aheads:
            self._dismiss(job, error)

    def end_involved(self, error: StrataError) -> None:
        """After a fault in a step. Waiting jobs are spared, unless no other is to blame."""
        starting, self._starting, self._may_admit = self._starting, None, True
        if not (self._running or starting):
            self.end_all(error, keep_state=False)
        for slot in list(self._running):
            self._end(slot, error, keep_state=False)
        if starting:
            self._dismiss(starting, error)

    def _end_cancelled(self) -> None:
        for slot in [slot for slot in self._running if slot.job.cancelled]:
            self._end(slot, None)
        for job in self._waiting.jobs + self._waiting.read_aheads:
            if job.cancelled:
                self._dismiss(job, None)

    def _admit(self) -> None:
        while self._may_admit:
            # First, since a fetch may end at any moment.
            self._may_admit = False
            if candidate := self._waiting.next(self._running):
                self._may_admit = True
                if candidate.needs_room:
                    self._preempt(self._youngest())
                else:
                    self._start(candidate)

    def _fetched(self) -> None:
        self._may_admit = True
        self._wake()

    def _youngest(self) -> Slot:
        return max(self._running, key=lambda slot: slot.job.arrival)

    def _start(self, candidate: Candidate) -> None:
        job, start = candidate.job, candidate.start
        self._starting = job
        with ExitStack() as unless_started:
            pin = unless_started.enter_context(self._cache.store.pin(job.scope, job.tokens))
            needs_logits = not job.read_ahead
            resumed = self._cache.resume(job.scope, job.tokens, start, needs_logits=needs_logits)
            self._starting = None
            if resumed is None:
                return
            slot = Slot(job, resumed.sequence, self._policy.plan(job, start), pin, self._batches)
            unless_started.pop_all()
        self._waiting.line_of(job).remove(job)
        self._running.append(slot)
        try:
            if job.began_at is None:
                job.began_at = job.progress = start.position
                job.driver.started(Reuse(start.position, start.held_tokens))
            elif start.position < job.preempted_at:
                job.driver.resumed(job.preempted_at - start.position)
        except Exception as error:
            self._end(slot, _failure(error))
            return
        self._hand_out([Outcome(slot, slot.position, resumed.logits)])

    def _make_room(self) -> None:
        """Preempt the youngest jobs until the rest fit. The oldest always does, so it ends."""
        while not self._live.make_room(sum(slot.pending_tokens for slot in self._running)):
            self._preempt(self._youngest())

    def _encoded_images(self) -> dict[Slot, Embedded]:
        parts = {}
        for slot in [slot for slot in self._running if slot.image]:
            try:
                ids = slot.job.tokens[slot.job.slices.edge_before(slot.position) :]
                if part := slot.job.encoding.part(ids, self._wake):
                    parts[slot] = part
            except Exception as error:
                self._end(slot, _failure(error))
        return parts

    def _evaluate(self, chunks: Sequence[Chunk]) -> None:
        if lost := self._live.tidy(sum(chunk.tokens for chunk in chunks)):
            self._preempt(next(r for r in self._running if r.sequence is lost), keep_state=False)
            return
        with self._passes.drafting(chunks):
            try:
                outcomes = self._passes.evaluate(chunks)
            except EngineError as error:
                log.error("%s", error)
                for chunk in chunks:
                    self._end(chunk.slot, error, keep_state=False)
                return
            self._batches += 1
            for chunk in chunks:
                chunk.slot.last_batch = self._batches
            self._hand_out(outcomes)

    def _hand_out(self, outcomes: Sequence[Outcome]) -> None:
        """Serve every driver before saving anything, so that no token waits for a copy."""
        ended = []
        with ExitStack() as pins:
            for outcome in outcomes:
                slot, error = outcome.slot, None
                try:
                    goes_on = self._drive(outcome)
                except Exception as raised:
                    goes_on, error = False, _failure(raised)
                if not goes_on:
                    # After a fault below, nothing else knows of the slots that have ended.
                    pins.enter_context(slot.pin)
                    ended.append(slot)
                    self._announce_end(slot, error)
            # All of them first: saving one may take cells that another's draft has put out of
            # its window.
            for outcome in outcomes:
                self._passes.settle(outcome)
            for outcome in outcomes:
                slot = outcome.slot
                is_prompt_end = slot.position == len(slot.job.prompt)
                self._policy.take_due(
                    slot.sequence, slot.stops, outcome.row if is_prompt_end else None
                )
            for slot in ended:
                self._put_away(slot, keep_state=self._catch_up(slot))

    def _drive(self, outcome: Outcome) -> bool:
        """Tell the driver how far it is, and take its next tokens. False if that was all."""
        slot = outcome.slot
        job = slot.job
        if not job.is_replying:
            # A job may be waiting for this prefix.
            self._may_admit = True
            if slot.position > job.progress:
                job.progress = slot.position
                job.driver.progressed(slot.position)
        if outcome.row is None:
            return slot.pending_tokens > 0
        if self._policy.takes_checkpoints(job) and not job.is_replying:
            slot.stops.add(slot.position, CheckpointKind.PROMPT_END)
        job.is_replying = True
        step = self._advance(slot, outcome.row)
        for token, row in outcome.draft:
            # A checkpoint needs the state at its own position, so a draft stops short of one.
            if row is None or list(step.tokens) != [token] or slot.stops.positions():
                break
            self._passes.accept(outcome)
            step = self._advance(slot, row)
        if outcome.draft:
            job.driver.drafted(len(outcome.draft), outcome.accepted)
        return len(step.tokens) > 0

    def _advance(self, slot: Slot, row: Logits) -> Step:
        step = slot.job.driver.advance(row)
        slot.job.append(step.tokens)
        if step.live_end_after is not None and self._policy.takes_checkpoints(slot.job):
            slot.stops.add(slot.position + step.live_end_after, CheckpointKind.LIVE_END)
        return step

    def _catch_up(self, slot: Slot) -> bool:
        """Evaluate again what went back with a draft, for the next round. False on a failure."""
        try:
            while slot.position < slot.reached and self._policy.saves(slot.job):
                self._passes.evaluate([Chunk(slot, slot.stops.next(slot.reached))])
                self._policy.take_due(slot.sequence, slot.stops)
        except EngineError as error:
            log.error("%s", error)
            return False
        return True

    def _preempt(self, slot: Slot, *, keep_state: bool = True) -> None:
        self._running.remove(slot)
        slot.job.preempted_at = slot.position
        insort(self._waiting.line_of(slot.job), slot.job, key=lambda job: job.arrival)
        self._put_away(slot, keep_state=keep_state)

    def _end(self, slot: Slot, error: StrataError | None, *, keep_state: bool = True) -> None:
        self._announce_end(slot, error)
        self._put_away(slot, keep_state=keep_state and self._catch_up(slot))

    def _announce_end(self, slot: Slot, error: StrataError | None) -> None:
        self._running.remove(slot)
        slot.job.encoding.is_wanted = False
        self._on_end(slot.job, error)
        if slot.job.source:
            slot.job.source.end(slot.job.tokens)

    def _dismiss(self, job: Job, error: StrataError | None) -> None:
        self._waiting.line_of(job).remove(job)
        self._may_admit, job.encoding.is_wanted = True, False
        self._on_end(job, error)

    def _put_away(self, slot: Slot, *, keep_state: bool) -> None:
        """Save what the slot has evaluated, and leave it live for whoever goes on from it."""
        self._may_admit = True
        with slot.pin:
            # No state ends inside an image, and only attention can go back to its start.
            if keep_state and (edge := slot.job.slices.edge_before(slot.position)) < slot.position:
                keep_state = not self._cache.has_checkpoints
                self._live.truncate(slot.sequence, edge if keep_state else 0)
            if keep_state and slot.position and self._policy.saves(slot.job):
                stored = self._cache.save(slot.sequence, slot.tip_kind)
                self._live.release(slot.sequence, stored=stored)
            else:
                self._live.clear(slot.sequence)


def _failure(error: Exception) -> StrataError:
    if isinstance(error, StrataError):
        return error
    log.error("a request failed on the engine's thread", exc_info=error)
    return EngineError(f"the reply failed: {error!r}")
