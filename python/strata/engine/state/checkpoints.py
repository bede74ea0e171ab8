"""Where a job's checkpoints go."""

import logging
from itertools import pairwise

from strata.engine.job import Job
from strata.engine.state.cache import Start, StateCache
from strata.engine.state.sequences import LiveSequence
from strata.settings import Settings
from strata.store import CheckpointKind
from strata.tokens import Logits

log = logging.getLogger(__name__)

# Evaluating so few tokens again costs less than one more checkpoint and one more batch.
NEAR_TOKENS = 8
# A round that is longer gets a checkpoint before the markers that end it, which take fewer.
_LONG_ROUND_TOKENS, _MARKER_TOKENS = 960, 32


class Stops:
    """The positions ahead at which a job's batch must end, because a checkpoint is due there."""

    def __init__(self) -> None:
        self._kinds: dict[int, list[CheckpointKind]] = {}

    def __bool__(self) -> bool:
        return bool(self._kinds)

    def add(self, position: int, kind: CheckpointKind) -> None:
        kinds = self._kinds.setdefault(position, [])
        if kind not in kinds:
            kinds.append(kind)

    def near(self, position: int) -> int:
        """A stop just before `position` that can stand in for one there, or else `position`."""
        close = (stop for stop in self._kinds if position - NEAR_TOKENS <= stop <= position)
        return max(close, default=position)

    def positions(self) -> list[int]:
        return sorted(self._kinds)

    def next(self, end: int) -> int:
        return min(end, *self._kinds) if self._kinds else end

    def pop(self, position: int) -> list[CheckpointKind]:
        return self._kinds.pop(position, [])


class CheckpointPolicy:
    def __init__(self, cache: StateCache, settings: Settings) -> None:
        self._cache = cache
        self._every_tokens = settings.checkpoint_every or 0
        self._thinking_end_min_tokens = settings.live_ckpt_min

    def saves(self, job: Job) -> bool:
        return job.save_state and self._cache.enabled

    def takes_checkpoints(self, job: Job) -> bool:
        return self.saves(job) and self._cache.has_checkpoints

    def plan(self, job: Job, start: Start) -> Stops:
        """The checkpoints to take in what is left of the prompt."""
        stops, resumed, end = Stops(), start.position, len(job.prompt)
        if not self.takes_checkpoints(job):
            return stops
        edge = job.slices.edge_before
        marks = (
            (job.system_end, CheckpointKind.SYSTEM_END),
            (job.last_user_start, CheckpointKind.USER_START),
            # Clients drop old images. The text before one may then end in another token.
            *((at - 1, CheckpointKind.BRANCH) for at in job.image_starts if at > resumed),
            (start.held_tokens if resumed < start.held_tokens < end else 0, CheckpointKind.BRANCH),
        )
        for mark, kind in marks:
            position = edge(mark or 0)
            if not position or position > end:
                continue
            if position < resumed:
                self._cache.store.mark(job.scope, job.prompt[:position], kind)
            elif position > resumed + NEAR_TOKENS:
                stops.add(stops.near(position) if kind is CheckpointKind.BRANCH else position, kind)
            elif resumed:
                stops.add(resumed, kind)

        every = self._every_tokens
        for before, after in pairwise([resumed, *stops.positions(), end]):
            # A shorter stretch is left whole, so a tool round that crosses a multiple is one batch.
            if 0 < every < after - before:
                for multiple in range((before // every + 1) * every, after, every):
                    if edge(multiple) > before:
                        stops.add(edge(multiple), CheckpointKind.PERIODIC)

        # To ask for a summary, Claude Code goes back to a round and adds to its results.
        last, results_end = max([resumed, *stops.positions()]), edge(max(end - _MARKER_TOKENS, 0))
        if job.is_round and end - last > _LONG_ROUND_TOKENS and results_end > last:
            stops.add(results_end, CheckpointKind.PERIODIC)
        return stops

    def take_due(self, sequence: LiveSequence, stops: Stops, logits: Logits | None = None) -> None:
        """Take the checkpoints that are due where the sequence stands."""
        for kind in stops.pop(len(sequence.tokens)):
            if kind is CheckpointKind.THINKING_END:
                self._take_at_thinking_end(sequence)
            else:
                self._cache.save(sequence, kind, logits)

    def _take_at_thinking_end(self, sequence: LiveSequence) -> None:
        position = len(sequence.tokens)
        newest = self._cache.store.match(sequence.scope, sequence.tokens).position
        is_far = 0 < self._thinking_end_min_tokens <= position - newest
        if is_far and self._cache.save(sequence, CheckpointKind.THINKING_END):
            log.info("checkpoint at the live end: %d tokens", position)
