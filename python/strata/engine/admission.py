"""Which waiting job may start now."""

from collections.abc import Sequence
from dataclasses import dataclass

from strata.engine.job import Job
from strata.engine.slot import Slot
from strata.engine.state.cache import Start, StateCache
from strata.engine.state.checkpoints import NEAR_TOKENS, CheckpointPolicy
from strata.engine.state.sequences import LiveSequences
from strata.store import CheckpointKind
from strata.tokens import common_prefix

MAX_READ_AHEADS = 16
# Room for each reply to grow, so that a job is not preempted as soon as it has started.
_HEADROOM_TOKENS = 256
# A shorter common prefix is not worth the wait for another job's restore.
_SHARED_TOKENS = 256


@dataclass(frozen=True)
class Candidate:
    job: Job
    start: Start
    # Jobs that were let past it have to be preempted first.
    needs_room: bool = False


class Admission:
    """The queue: jobs in order of arrival, and then read-aheads once the model is free.

    What fits goes past a job that waits for room. That costs the large job nothing: once all that
    came before it have ended, it has those that came after it preempted.
    """

    def __init__(
        self, cache: StateCache, live: LiveSequences, policy: CheckpointPolicy, parallel: int
    ) -> None:
        self._cache, self._live, self._policy, self._parallel = cache, live, policy, parallel
        self.jobs: list[Job] = []
        self.read_aheads: list[Job] = []

    def line_of(self, job: Job) -> list[Job]:
        return self.read_aheads if job.read_ahead else self.jobs

    def next(self, running: Sequence[Slot]) -> Candidate | None:
        has_slot = len(running) < self._parallel
        oldest = min((slot.job.arrival for slot in running), default=0)
        passed: list[Job] = []
        for job in self.jobs if self.jobs or running else self.read_aheads:
            is_due = job.was_overtaken and job.arrival < oldest
            if not (has_slot or is_due):
                continue
            start = self._cache.find(job)
            if any(self._follows(job, start, leader) for leader in running):
                continue
            fits = has_slot and self._fits(job, start, running)
            if fits or is_due:
                for earlier in passed:
                    earlier.was_overtaken = True
                return Candidate(job, start, needs_room=not fits)
            passed.append(job)
        return None

    def needless_read_aheads(self, arrived: Job, running: Sequence[Slot]) -> list[Job]:
        """Those whose conversation has moved on, or that `arrived` pushes out of the queue."""
        if not arrived.read_ahead:
            return [job for job in self.read_aheads if _is_overtaken(job, arrived)]
        others = self.jobs + [slot.job for slot in running]
        if any(_is_overtaken(arrived, other) for other in others):
            return [arrived]
        return self.read_aheads[:-MAX_READ_AHEADS]

    def _fits(self, job: Job, start: Start, running: Sequence[Slot]) -> bool:
        if not running:
            return True
        capacity = self._live.capacity_tokens
        promised = self._live.busy_cells(start.base) + sum(slot.pending_tokens for slot in running)
        headroom = min(_HEADROOM_TOKENS, capacity // 32) * (len(running) + 1)
        return promised + len(job.tokens) - start.kept_tokens + headroom <= capacity

    def _follows(self, job: Job, start: Start, leader: Slot) -> bool:
        """Whether to wait for a prefix that `leader` is loading, or prefilling and will save."""
        first = leader.job
        if first.scope != job.scope:
            return False
        if leader.loader:
            # The two can then share its cells.
            return common_prefix(first.tokens, job.tokens) > start.kept_tokens + _SHARED_TOKENS
        if first.is_replying or not self._policy.saves(first):
            return False
        shared = common_prefix(first.prompt, job.tokens)
        # Only the end of a prompt is saved with its logits.
        if shared == len(job.tokens) < len(first.prompt):
            shared -= 1
        shared = job.slices.edge_before(shared)
        if self._cache.has_checkpoints:
            shared = leader.stops.near(shared)
        if shared <= start.position + NEAR_TOKENS or shared <= leader.position:
            return False
        if self._cache.has_checkpoints:
            leader.stops.add(shared, CheckpointKind.BRANCH)
        return True


def _is_overtaken(read_ahead: Job, job: Job) -> bool:
    if read_ahead.scope != job.scope:
        return False
    shared = common_prefix(read_ahead.tokens, job.tokens)
    has_read = read_ahead.began_at is not None and read_ahead.progress > read_ahead.began_at
    return shared == len(read_ahead.tokens) or (has_read and shared >= read_ahead.progress)
