"""Moving state between live sequences and the store. A loss here costs time and nothing else."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from strata.engine.job import Job
from strata.engine.state.loader import Loader
from strata.engine.state.memory import SEGMENT_TOKENS, Memory
from strata.engine.state.sequences import LiveSequence, LiveSequences, Overlap
from strata.errors import EngineError
from strata.images.ids import Slices
from strata.store import CheckpointKind, Layout, StateStore
from strata.tokens import Logits, Tokens

log = logging.getLogger(__name__)

# Each segment costs llama.cpp a scan of all cells, and the disk a file.
_LEAST_SEGMENT_TOKENS = 64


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


class StateCache:
    def __init__(
        self, memory: Memory, live: LiveSequences, store: StateStore, *, enabled: bool
    ) -> None:
        self._memory, self._live, self.store = memory, live, store
        self.enabled = enabled
        self.has_checkpoints = memory.layout is not Layout.SEGMENTS
        piece_tokens = store.piece_bytes // max(memory.token_bytes, 1)
        self.segment_tokens = min(max(piece_tokens, _LEAST_SEGMENT_TOKENS), SEGMENT_TOKENS)

    def find(self, job: Job) -> Start:
        if not self.enabled:
            return Start()
        scope, tokens = job.scope, job.tokens
        match = self.store.match(scope, tokens[: job.restorable_tokens])
        overlaps = self._live.overlaps(scope, tokens, job.slices)
        held = max([match.held_tokens, *(overlap.tokens for overlap in overlaps)])
        # Without a stored row, the last token has to be evaluated for its logits.
        limit = len(tokens) - (not job.read_ahead)
        if match.position > limit and not match.has_logits:
            match = self.store.match(scope, tokens[:limit])

        usable = [o for o in overlaps if self._memory.can_fork or not o.sequence.busy]
        position = max([match.position, *(self._reach(overlap, limit) for overlap in usable)])
        position = job.slices.edge_before(position)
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

    def resume(self, job: Job, start: Start) -> tuple[LiveSequence, Loader | None] | None:
        """A sequence with what is live of `start`, and a loader for any rest. None if lost."""
        tokens = job.tokens[: start.position]
        # Asked now, since taking a sequence changes the answer.
        is_live = self._is_ready(start.base, start.position) if start.base else not start.position
        needs_row = start.position == len(job.tokens) and not job.read_ahead
        restore = None
        if needs_row or not is_live:
            restore = self.store.restore(job.scope, tokens, start.kept_tokens)
            if restore is None:
                return None
        sequence = self._live.take(job.scope, job.slices, start.base)
        self._live.make_room(start.position - start.kept_tokens)
        if restore is None:
            return sequence, None
        if self._memory.layout is Layout.WHOLE:
            self._live.truncate(sequence, 0)
        loader = Loader(self._memory, self._live, self.store, job, sequence, restore, len(tokens))
        return sequence, loader

    def save(
        self, sequence: LiveSequence, kind: CheckpointKind | None, logits: Logits | None = None
    ) -> bool:
        """Add what the store lacks to restore the sequence as it is. False if it could not.

        Without a `kind`, only segments are added.
        """
        scope, tokens = sequence.scope, sequence.tokens
        kind = kind if self.has_checkpoints else None
        try:
            match = self.store.match(scope, tokens)
            if match.position == len(tokens) and (logits is None or match.has_logits):
                return kind is None or self.store.mark(scope, tokens, kind)
            has_segments = self._memory.layout is not Layout.WHOLE
            if has_segments and not self._save_segments(sequence, match.held_tokens):
                return False
            if kind is not None:
                end = sequence.slices.position_of(len(tokens))
                blob = self._memory.checkpoint(sequence.id, end)
                self.store.add_checkpoint(scope, tokens, blob, kind, logits)
        except (EngineError, MemoryError) as error:
            log.warning("could not save the state of %d tokens: %r", len(tokens), error)
            return False
        return self.store.match(scope, tokens).position == len(tokens)

    def forget(self, scope: bytes, tokens: Tokens) -> None:
        """Drop all that begins with `tokens`, whose last one is text or starts an image."""
        self._live.forget(scope, tokens)
        # Without tokens, `Engine.forget_scope` chooses what the store drops.
        if len(tokens):
            end = Slices(tokens).position_of(len(tokens) - 1)
            self.store.forget(scope, tokens, lambda blob: self._memory.shorten(blob, end))

    def _save_segments(self, sequence: LiveSequence, held_tokens: int) -> bool:
        scope, tokens, slices = sequence.scope, sequence.tokens, sequence.slices
        for start, end in self._segments(slices, held_tokens, len(tokens)):
            prefix = tokens[:end]
            blob = self._memory.cut(sequence.id, slices.position_of(start), slices.position_of(end))
            self.store.add_segment(scope, prefix, start, blob)
            # A full store turns it away, and would turn away the rest of the context too.
            if self.store.match(scope, prefix).held_tokens < len(prefix):
                return False
        return True

    def _segments(self, slices: Slices, start: int, total: int) -> Iterator[tuple[int, int]]:
        """A slice that is longer than a segment is one of its own, which is never used in part."""
        start, total = slices.edge_before(start), slices.edge_before(total)
        while start < total:
            end = slices.edge_before(min(start + self.segment_tokens, total))
            if end == start and (cells := slices.at(start)):
                end = cells.stop
            yield start, end
            start = end
