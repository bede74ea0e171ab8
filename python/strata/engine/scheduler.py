"""The main loop: admit jobs, load state, evaluate one batch, hand out its logits, save state.

Invariants, between steps:
- A job is either waiting or running, until its driver has heard `ended`.
- Every running job is loading its state, or has tokens pending and no checkpoint due where it is.
- A read-ahead runs alone.
- No sequence holds a drafted token that was not sampled.
"""

import logging
import time
from bisect import insort
from collections.abc import Sequence
from itertools import count

from strata.engine.admission import Admission, Candidate
from strata.engine.batching import Chunk
from strata.engine.driving import announce_start, drive
from strata.engine.inbox import Inbox
from strata.engine.job import Job
from strata.engine.passes import Outcome, Passes
from strata.engine.slot import Slot
from strata.engine.state.cache import StateCache
from strata.engine.state.checkpoints import CheckpointPolicy
from strata.engine.state.sequences import LiveSequences
from strata.errors import EngineError, StrataError
from strata.llama.batch import Embedded
from strata.settings import Settings
from strata.tokens import Tokens, common_prefix

log = logging.getLogger(__name__)

# Most tools return within this, and their round would wait for a read-ahead's batch to end.
TOOL_SECONDS = 1.0
# Between two passes, restores get as long as the last pass took, within these bounds.
_LEAST_LOAD_SECONDS = 0.002
_MOST_LOAD_SECONDS = 0.1
# The segments of so much of a prompt's end are saved after its first token.
_LAST_STRETCH_TOKENS = 2048


class Scheduler:
    def __init__(
        self,
        passes: Passes,
        live: LiveSequences,
        cache: StateCache,
        inbox: Inbox,
        settings: Settings,
    ) -> None:
        self._passes, self._live, self._cache, self._inbox = passes, live, cache, inbox
        self._policy = CheckpointPolicy(cache, settings)
        self._waiting = Admission(cache, live, self._policy, settings.parallel)
        self._arrivals = count(1)
        self._running: list[Slot] = []
        # Looking for state takes a pass over the prompt, too much to repeat for every token.
        self._may_admit = False
        self._starting: Job | None = None
        self._batches = 0
        self._round_due_by = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting.jobs or self._waiting.read_aheads)

    @property
    def jobs(self) -> list[Job]:
        return [*(s.job for s in self._running), *self._waiting.jobs, *self._waiting.read_aheads]

    @property
    def running_requests(self) -> int:
        """From any thread."""
        return sum(not (slot.job.read_ahead or slot.job.has_ended) for slot in tuple(self._running))

    def add(self, job: Job) -> None:
        if job.read_ahead and not self._policy.saves(job):
            self._inbox.finish(job, None)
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
        self._load_state()
        parts = self._encoded_images()
        chunks = self._passes.plan([slot for slot in self._running if not slot.loader], parts)
        if not chunks:
            self._inbox.wait(None, or_until=self._can_go_on)
        elif self._moves_down(chunks):
            return
        elif any(chunk.draft for chunk in chunks):
            with self._passes.drafting(chunks):
                self._run_pass(chunks)
        else:
            self._run_pass(chunks)

    def forget(self, scope: bytes, tokens: Tokens) -> None:
        """Drop the state that begins with `tokens`, and the read-aheads that would save it anew."""
        for slot in list(self._running):
            if slot.job.scope == scope and (slot.loader or slot.job.read_ahead):
                self._preempt(slot)
        for job in list(self._waiting.read_aheads):
            if job.scope == scope and common_prefix(job.tokens, tokens) == len(tokens):
                self._dismiss(job, None)
        self._cache.forget(scope, tokens)

    def end_all(self, error: StrataError, *, keep_state: bool) -> None:
        for slot in list(self._running):
            self._end(slot, error, keep_state=keep_state)
        for job in self.jobs:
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
        for slot in tuple(self._running):
            if slot.job.cancelled:
                self._end(slot, None)
        for job in self._waiting.jobs + self._waiting.read_aheads:
            if job.cancelled:
                self._dismiss(job, None)

    def _admit(self) -> None:
        while self._may_admit:
            candidate = self._waiting.next(self._running)
            if candidate is None:
                self._may_admit = False
            elif candidate.needs_room:
                self._preempt(self._youngest())
            elif candidate.job.read_ahead and self._a_round_arrives():
                return
            else:
                self._start(candidate)

    def _a_round_arrives(self) -> bool:
        """Keep the model free while a tool is likely to return."""
        return self._inbox.wait(self._round_due_by - time.monotonic())

    def _start(self, candidate: Candidate) -> None:
        job, start = candidate.job, candidate.start
        self._starting = job
        if resumed := self._cache.resume(job, start):
            sequence, loader = resumed
            stops, pin = self._policy.plan(job, start), self._cache.store.pin(job.scope, job.tokens)
            slot = Slot(job, sequence, stops, pin, start, loader, self._batches)
            self._waiting.line_of(job).remove(job)
            self._running.append(slot)
        self._starting = None
        if resumed:
            self._load(slot, deadline=0)

    def _load_state(self) -> None:
        if not (loading := [slot for slot in self._running if slot.loader]):
            return
        seconds = min(max(self._passes.last_seconds, _LEAST_LOAD_SECONDS), _MOST_LOAD_SECONDS)
        deadline = time.monotonic() + seconds
        for slot in loading:
            self._load(slot, deadline)
        # One that came with its logits has a token pending now.
        self._make_room()

    def _load(self, slot: Slot, deadline: float) -> None:
        loader = slot.loader
        if loader and not loader.advance(deadline):
            self._preempt(slot, keep_state=False)
        elif loader is None or loader.is_done:
            slot.loader, slot.saved_tokens, self._may_admit = None, slot.position, True
            try:
                announce_start(slot)
            except Exception as error:
                self._end(slot, _failure(error))
                return
            self._hand_out([Outcome(slot, slot.position, loader.logits if loader else None)])

    def _make_room(self) -> None:
        """Preempt the youngest jobs until the rest fit. The oldest always does, so it ends."""
        while not self._live.make_room(sum(slot.pending_tokens for slot in self._running)):
            self._preempt(self._youngest())

    def _youngest(self) -> Slot:
        return max(self._running, key=lambda slot: slot.job.arrival)

    def _encoded_images(self) -> dict[Slot, Embedded]:
        parts = {}
        for slot in tuple(self._running):
            if not slot.loader and slot.image:
                ids = slot.job.tokens[slot.job.slices.edge_before(slot.position) :]
                try:
                    if part := slot.job.encoding.part(ids, self._inbox.wake):
                        parts[slot] = part
                except Exception as error:
                    self._end(slot, _failure(error))
        return parts

    def _can_go_on(self) -> bool:
        """False while all that runs waits for the encoder."""
        waits = [slot.job.encoding.is_waiting for slot in self._running]
        return self._may_admit or not (waits and all(waits))

    def _run_pass(self, chunks: Sequence[Chunk]) -> None:
        try:
            outcomes = self._passes.evaluate(chunks)
        except EngineError as error:
            log.error("%s", error)
            for chunk in chunks:
                self._end(chunk.slot, error, keep_state=False)
            return
        self._batches += 1
        self._hand_out(outcomes)

    def _moves_down(self, chunks: Sequence[Chunk]) -> bool:
        """A job that is preempted comes back into the lowest free cells. Whether any was."""
        if not self._live.tidy(sum(chunk.tokens for chunk in chunks)):
            return False
        settled = (slot for slot in self._running if not (slot.loader or slot.image))
        movable = {slot.sequence: slot for slot in settled if self._policy.saves(slot.job)}
        slots = [movable[sequence] for sequence in self._live.too_high(movable)]
        # If the store cannot hold one's state, the others might come back to its cells.
        if not (slots and all(self._cache.save(slot.sequence, slot.tip_kind) for slot in slots)):
            return False
        for slot in slots:
            self._preempt(slot, keep_state=False)
        return True

    def _hand_out(self, outcomes: Sequence[Outcome]) -> None:
        """Serve every driver before saving anything, so that no token waits for a copy."""
        for outcome in outcomes:
            slot = outcome.slot
            slot.last_batch = self._batches
            # A job may be waiting for this prefix.
            self._may_admit |= not slot.job.is_replying
            try:
                if not drive(outcome, self._passes, self._policy):
                    self._announce_end(slot.job, None)
            except Exception as error:
                self._announce_end(slot.job, _failure(error))
        # All of them first: saving one may take cells that another's draft has put out of its
        # window.
        for outcome in outcomes:
            self._passes.settle(outcome)
        for outcome in outcomes:
            slot = outcome.slot
            if slot.stops:
                row = outcome.row if slot.position == len(slot.job.prompt) else None
                self._policy.take_due(slot.sequence, slot.stops, row)
        # Only now, since catching up overwrites the rows.
        for outcome in outcomes:
            slot = outcome.slot
            if slot.job.has_ended:
                self._retire(slot, keep_state=True)
            elif slot.position - slot.saved_tokens >= self._cache.segment_tokens:
                self._save_segments(slot)

    def _save_segments(self, slot: Slot) -> None:
        """As the job goes, so that no long copy is left for its end to hold up the others."""
        is_near_first_token = (
            not slot.job.is_replying and slot.pending_tokens <= _LAST_STRETCH_TOKENS
        )
        if self._policy.saves(slot.job) and not is_near_first_token:
            self._cache.save(slot.sequence, None)
            slot.saved_tokens = slot.position

    def _preempt(self, slot: Slot, *, keep_state: bool = True) -> None:
        if not slot.loader:
            slot.job.preempted_at = slot.position
        insort(self._waiting.line_of(slot.job), slot.job, key=lambda job: job.arrival)
        self._release(slot, keep_state=keep_state)

    def _end(self, slot: Slot, error: StrataError | None, *, keep_state: bool = True) -> None:
        self._announce_end(slot.job, error)
        self._retire(slot, keep_state=keep_state)

    def _dismiss(self, job: Job, error: StrataError | None) -> None:
        self._waiting.line_of(job).remove(job)
        self._may_admit = True
        self._announce_end(job, error)

    def _announce_end(self, job: Job, error: StrataError | None) -> None:
        self._inbox.finish(job, error)
        if not job.read_ahead:
            self._round_due_by = time.monotonic() + TOOL_SECONDS * job.driver.made_calls

    def _retire(self, slot: Slot, *, keep_state: bool) -> None:
        source, slot.job.source = slot.job.source, None
        if source:
            source.end(slot.job.tokens)
        self._release(slot, keep_state=keep_state and self._catch_up(slot))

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

    def _release(self, slot: Slot, *, keep_state: bool) -> None:
        """Save what the slot has evaluated, and leave it live for whoever goes on from it."""
        self._running.remove(slot)
        self._may_admit = True
        with slot.pin:
            # No state ends inside an image or a restore, and only attention can be cut there.
            edge = slot.job.slices.edge_before(slot.position)
            if keep_state and (slot.loader or edge < slot.position):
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
