"""Which waiting job may start now."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from strata.engine.state.cache import Start, StateCache
from strata.engine.state.checkpoints import NEAR_TOKENS, CheckpointPolicy
from strata.engine.state.sequences import LiveSequences
from strata.engine.task import Run, Task
from strata.store import CheckpointKind
from strata.tokens import common_prefix

MAX_READ_AHEADS = 16
# Room for each reply to grow, so that a job is not parked as soon as it has started.
_HEADROOM_TOKENS = 256


@dataclass(frozen=True)
class Candidate:
    task: Task
    start: Start
    # Jobs that were let past it have to be parked first.
    needs_room: bool = False


class Admission:
    """The queue: jobs in order of arrival, and then read-aheads once the model is free.

    What fits goes past a job that waits for room. That costs the large job nothing: once all that
    came before it have ended, it has those that came after it parked.
    """

    def __init__(
        self,
        cache: StateCache,
        live: LiveSequences,
        policy: CheckpointPolicy,
        parallel: int,
        fetched: Callable[[], None],
    ) -> None:
        """`fetched` is called, on any thread, when a job's state has come from the disk."""
        self._cache, self._live, self._policy = cache, live, policy
        self._parallel, self._fetched = parallel, fetched
        self.jobs: list[Task] = []
        self.read_aheads: list[Task] = []

    def line_of(self, task: Task) -> list[Task]:
        return self.read_aheads if task.job.read_ahead else self.jobs

    def next(self, running: Sequence[Run]) -> Candidate | None:
        has_slot = len(running) < self._parallel
        oldest = min((run.task.arrival for run in running), default=0)
        passed: list[Task] = []
        fetched: Callable[[], None] | None = self._fetched
        for task in self.jobs if self.jobs or running else self.read_aheads:
            job, is_due = task.job, task.was_overtaken and task.arrival < oldest
            if not (has_slot or is_due):
                continue
            start = self._cache.find(job.scope, task.tokens, needs_logits=not job.read_ahead)
            if any(self._follows(task, start, leader) for leader in running):
                continue
            fits = has_slot and self._fits(task, start, running)
            if not (fits or is_due):
                passed.append(task)
            elif self._cache.fetch(job, task.tokens, start, fetched):
                for earlier in passed:
                    earlier.was_overtaken = True
                return Candidate(task, start, needs_room=not fits)
            else:
                # Only the first in line fetches, or each could throw away what the other got.
                fetched = None
                passed.append(task)
        return None

    def needless_read_aheads(self, arrived: Task, running: Sequence[Run]) -> list[Task]:
        """Those whose conversation has moved on, or that `arrived` pushes out of the queue."""
        if not arrived.job.read_ahead:
            return [task for task in self.read_aheads if _is_overtaken(task, arrived)]
        others = self.jobs + [run.task for run in running]
        if any(_is_overtaken(arrived, other) for other in others):
            return [arrived]
        return self.read_aheads[:-MAX_READ_AHEADS]

    def _fits(self, task: Task, start: Start, running: Sequence[Run]) -> bool:
        if not running:
            return True
        capacity = self._live.capacity_tokens
        promised = self._live.busy_cells(start.base) + sum(run.pending_tokens for run in running)
        headroom = min(_HEADROOM_TOKENS, capacity // 32) * (len(running) + 1)
        return promised + len(task.tokens) - start.kept_tokens + headroom <= capacity

    def _follows(self, task: Task, start: Start, leader: Run) -> bool:
        """Whether to wait for a prefix that `leader` is reading. If so, it will save it."""
        job = leader.task.job
        if job.scope != task.job.scope or leader.task.is_replying or not self._policy.saves(job):
            return False
        shared = common_prefix(job.prompt, task.tokens)
        # Only the end of a prompt is saved with its logits.
        if shared == len(task.tokens) < len(job.prompt):
            shared -= 1
        shared = task.slices.edge_before(shared)
        if self._cache.has_checkpoints:
            shared = leader.stops.near(shared)
        if shared <= start.position + NEAR_TOKENS or shared <= leader.position:
            return False
        if self._cache.has_checkpoints:
            leader.stops.add(shared, CheckpointKind.BRANCH)
        return True


def _is_overtaken(read_ahead: Task, job: Task) -> bool:
    if read_ahead.job.scope != job.job.scope:
        return False
    shared = common_prefix(read_ahead.tokens, job.tokens)
    has_read = read_ahead.began_at is not None and read_ahead.progress > read_ahead.began_at
    return shared == len(read_ahead.tokens) or (has_read and shared >= read_ahead.progress)
