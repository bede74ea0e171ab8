"""Loading a job's state from the store into its sequence, a few pieces between passes."""

import logging
import time

from strata.engine.job import Job
from strata.engine.state.memory import Memory
from strata.engine.state.sequences import LiveSequence, LiveSequences
from strata.errors import EngineError
from strata.store import Body, Restore, Segment, StateStore
from strata.tokens import Logits

log = logging.getLogger(__name__)


class Loader:
    def __init__(
        self,
        memory: Memory,
        live: LiveSequences,
        store: StateStore,
        job: Job,
        sequence: LiveSequence,
        restore: Restore,
        position: int,
    ) -> None:
        self._memory, self._live, self._store = memory, live, store
        self._job, self._sequence, self._restore = job, sequence, restore
        self._tokens = job.tokens[:position]
        # The row that follows all of the job's tokens, if they were all stored with it.
        self.logits: Logits | None = None

    @property
    def is_done(self) -> bool:
        return self._restore.is_done

    def advance(self, deadline: float) -> bool:
        """Load a piece's worth that is at hand, and more until the deadline. False on a failure."""
        room_bytes, piece = self._store.piece_bytes, None
        try:
            while not self.is_done and (room_bytes > 0 or time.monotonic() < deadline):
                if (piece := self._restore.take(max(deadline - time.monotonic(), 0))) is None:
                    return True
                self._load(piece)
                room_bytes -= piece.blob.nbytes
            if self.is_done:
                self._finish()
        except (EngineError, OSError, MemoryError) as error:
            if self._memory.fault:
                raise
            self._note_failure(error, piece)
            return False
        return True

    def _load(self, piece: Segment | Body) -> None:
        sequence = self._sequence
        if isinstance(piece, Segment):
            start, end = map(sequence.slices.position_of, (piece.start, piece.end))
            self._memory.restore(sequence.id, [Segment(start, end, piece.blob)], None)
            self._live.extend(sequence, self._tokens[: piece.end])
        else:
            self._memory.restore(sequence.id, [], piece.blob)
            if len(self._tokens) == len(self._job.tokens) and not self._job.read_ahead:
                self.logits = piece.logits

    def _finish(self) -> None:
        sequence, position = self._sequence, len(self._tokens)
        # It may end with an image, whose cells can share their positions.
        edges = (sequence.slices.edge_before(position - 1), position)
        start, end = map(sequence.slices.position_of, edges)
        if not start <= self._memory.context.last_position(sequence.id) < end:
            raise EngineError("it ends at another position")
        self._live.extend(sequence, self._tokens)

    def _note_failure(self, error: Exception, piece: Segment | Body | None) -> None:
        """It may be a passing one. At the second, the job does without the piece."""
        job, position = self._job, len(self._tokens)
        if job.failed_restore != position:
            job.failed_restore = position
        elif isinstance(error, EngineError):
            end = piece.end if isinstance(piece, Segment) else position
            log.warning("dropping the saved state that ends at token %d: %s", end, error)
            self._store.discard(job.scope, job.tokens, end, is_segment=isinstance(piece, Segment))
        else:
            # Such as a lack of file descriptors or memory. Nothing is wrong with the state.
            job.restorable_tokens = min(len(self._sequence.tokens), position - 1)
            log.warning("cannot restore the state of %d tokens now: %r", position, error)
