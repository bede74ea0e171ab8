"""Moving state between live sequences and the store. A loss here costs time and nothing else."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from strata.engine.job import Job
from strata.engine.state.memory import SEGMENT_TOKENS, Memory
from strata.engine.state.sequences import LiveSequence, LiveSequences, Overlap
from strata.errors import EngineError
from strata.images.ids import Slices
from strata.store import CheckpointKind, Layout, Restore, StateStore
from strata.tokens import Logits, Tokens

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """The deepest position at which a job can begin, and where its state comes from.

    0 ------- base.tokens ------- position ------- held_tokens ------- end of the prompt
         live        from the store       no checkpoint           never seen
    """

    position: int = 0
    held_tokens: int = 0
    base: Overlap | None = None

    @property
    def kept_tokens(self) -> int:
        return self.base.tokens if self.base else 0


@dataclass(frozen=True)
class Resumed:
    sequence: LiveSequence
    # The row that follows the sequence, if the store had it.
    logits: Logits | None


class StateCache:
    def __init__(
        self, memory: Memory, live: LiveSequences, store: StateStore, *, enabled: bool
    ) -> None:
        self._memory, self._live, self.store = memory, live, store
        self.enabled = enabled
        # The scope and position of the last restore, if llama.cpp refused it.
        self._refused: tuple[bytes, int] | None = None
        self.has_checkpoints = memory.layout is not Layout.SEGMENTS

    def find(self, scope: bytes, tokens: Tokens, *, needs_logits: bool) -> Start:
        if not self.enabled:
            return Start()
        match = self.store.match(scope, tokens)
        overlaps = self._live.overlaps(scope, tokens)
        held = max([match.held_tokens, *(overlap.tokens for overlap in overlaps)])
        # Without a stored row, the last token has to be read for its logits.
        limit = len(tokens) - needs_logits
        if match.position > limit and not match.has_logits:
            match = self.store.match(scope, tokens[:limit])

        usable = [o for o in overlaps if self._memory.can_fork or not o.sequence.busy]
        position = max([match.position, *(self._reach(overlap, limit) for overlap in usable)])
        position = Slices(tokens).edge_before(position)
        bases = [Overlap(overlap.sequence, min(overlap.tokens, position)) for overlap in usable]
        if self._memory.layout is Layout.WHOLE:
            bases = [base for base in bases if self._is_ready(base, position)]
        base = max(
            (base for base in bases if base.tokens),
            key=lambda base: (base.tokens, self._is_ready(base, position), not base.sequence.busy),
            default=None,
        )
        return Start(position, held, base)

    def _reach(self, overlap: Overlap, limit: int) -> int:
        """How far a live sequence gets a job without the store."""
        reach = min(overlap.tokens, limit)
        return reach if self._is_ready(Overlap(overlap.sequence, reach), reach) else 0

    def _is_ready(self, base: Overlap, position: int) -> bool:
        is_at_tip = not base.sequence.busy and len(base.sequence.tokens) == position
        return base.tokens == position and (is_at_tip or not self.has_checkpoints)

    def fetch(
        self, job: Job, tokens: Tokens, start: Start, arrived: Callable[[], None] | None
    ) -> bool:
        """Whether `resume` need not wait for the disk. If it must, `arrived` says when to ask."""
        return not self._needs_store(tokens, start, not job.read_ahead) or self.store.fetch(
            job.scope, tokens, start.position, start.kept_tokens, arrived
        )

    def _is_live(self, start: Start) -> bool:
        return self._is_ready(start.base, start.position) if start.base else start.position == 0

    def _needs_store(self, tokens: Tokens, start: Start, needs_logits: bool) -> bool:
        return not self._is_live(start) or (needs_logits and start.position == len(tokens))

    def resume(
        self, scope: bytes, tokens: Tokens, start: Start, *, needs_logits: bool
    ) -> Resumed | None:
        """Make a sequence live at `start`. None if that state was lost: find another."""
        # Asked now, since taking a sequence changes the answer.
        position, is_live, restore = start.position, self._is_live(start), None
        if self._needs_store(tokens, start, needs_logits):
            restore = self.store.load(scope, tokens, position, start.kept_tokens)
            if restore is None:
                return None
        sequence = self._live.take(scope, start.base)
        self._live.make_room(position - start.kept_tokens)
        if restore and not is_live and not self._restore(sequence, restore, tokens[:position]):
            return None
        self._live.extend(sequence, tokens[:position])
        return Resumed(sequence, restore.logits if restore and position == len(tokens) else None)

    def _restore(self, sequence: LiveSequence, restore: Restore, tokens: Tokens) -> bool:
        """A refusal may be a passing one. At the second, only the part that was refused goes."""
        scope, position, at_fault = sequence.scope, len(tokens), None
        refused, self._refused = self._refused, None
        slices = Slices(tokens)
        try:
            for at_fault in restore.segments:
                start, end = map(slices.position_of, (at_fault.start, at_fault.end))
                self._memory.restore(sequence.id, [replace(at_fault, start=start, end=end)], None)
            at_fault = None
            self._memory.restore(sequence.id, [], restore.checkpoint)
            # It may end with an image, whose cells can share their positions.
            start, end = map(slices.position_of, (slices.edge_before(position - 1), position))
            if not start <= self._memory.context.last_position(sequence.id) < end:
                raise EngineError("it ends at another position")
        except EngineError as error:
            self._live.clear(sequence)
            if self._memory.context.fault:
                raise
            if refused == (scope, position):
                end = at_fault.end if at_fault else position
                log.warning("dropping the saved state that ends at token %d: %s", end, error)
                self.store.discard(scope, tokens, end, is_segment=at_fault is not None)
            else:
                self._refused = scope, position
            return False
        return True

    def save(
        self, sequence: LiveSequence, kind: CheckpointKind, logits: Logits | None = None
    ) -> bool:
        """Add what the store lacks to restore the sequence as it is. False if it could not."""
        scope, tokens = sequence.scope, sequence.tokens
        try:
            match = self.store.match(scope, tokens)
            if match.position == len(tokens) and (logits is None or match.has_logits):
                return not self.has_checkpoints or self.store.mark(scope, tokens, kind)
            has_segments = self._memory.layout is not Layout.WHOLE
            if has_segments and not self._save_segments(sequence, match.held_tokens):
                return False
            if self.has_checkpoints:
                blob = self._memory.checkpoint(sequence.id, Slices(tokens).position_of(len(tokens)))
                self.store.add_checkpoint(scope, tokens, blob, kind, logits)
        except (EngineError, MemoryError) as error:
            log.warning("could not save the state of %d tokens: %r", len(tokens), error)
            return False
        return self.store.match(scope, tokens).position == len(tokens)

    def _save_segments(self, sequence: LiveSequence, held_tokens: int) -> bool:
        scope, tokens = sequence.scope, sequence.tokens
        slices = Slices(tokens)
        for start, end in _segments(slices, slices.edge_before(held_tokens), len(tokens)):
            prefix = tokens[:end]
            blob = self._memory.cut(sequence.id, slices.position_of(start), slices.position_of(end))
            self.store.add_segment(scope, prefix, start, blob)
            # A full store turns it away, and would turn away the rest of the context too.
            if self.store.match(scope, prefix).held_tokens < len(prefix):
                return False
        return True


def _segments(slices: Slices, start: int, total: int) -> Iterator[tuple[int, int]]:
    """A slice that is longer than a segment is one of its own, which is never used in part."""
    while start < total:
        end = slices.edge_before(min(start + SEGMENT_TOKENS, total))
        if end == start and (cells := slices.at(start)):
            end = cells.stop
        yield start, end
        start = end
