"""Which tokens go into the next batch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strata.engine.slot import Slot
from strata.llama.batch import Embedded, ImageSpan, Span

# With flash attention a CPU prefills a shorter batch at half the speed.
_FAST_BATCH_TOKENS = 64


@dataclass(slots=True)
class Chunk:
    slot: Slot
    end: int
    # Follows `end`, with a row of logits for each token.
    draft: Sequence[int] = ()
    # Set if it is cells of an image.
    part: Embedded | None = None
    # The tokens before `end` get a row each too, though only the last is used.
    has_all_rows: bool = False

    @property
    def tokens(self) -> int:
        return self.end - self.slot.position + len(self.draft)

    @property
    def is_decode(self) -> bool:
        """Whether it takes a reply to its next sample."""
        return self.slot.job.is_replying and self.end == len(self.slot.job.tokens)

    def span(self) -> Span:
        job, position = self.slot.job, self.slot.position
        tokens = job.tokens[position : self.end]
        if self.draft:
            tokens = np.concatenate([tokens, np.array(self.draft, np.int32)])
        has_rows = self.end == len(job.tokens) and not job.read_ahead
        rows = len(tokens) if self.has_all_rows else has_rows + len(self.draft)
        return Span(self.slot.sequence.id, job.slices.position_of(position), tokens, rows)

    def image_span(self) -> ImageSpan:
        slot, cells = self.slot, self.slot.image
        assert self.part and cells
        own = range(slot.position - cells.start, self.end - cells.start)
        return ImageSpan(slot.sequence.id, slot.job.slices.position_of(cells.start), self.part, own)


def image_chunk(slot: Slot, part: Embedded, batch_tokens: int, *, is_alone: bool) -> Chunk:
    cells = slot.image
    assert cells
    room = batch_tokens if is_alone and not slot.job.read_ahead else _shared_room(batch_tokens)
    end = min(cells.stop, slot.position + room) if part.is_causal else cells.stop
    return Chunk(slot, end, part=part)


def _shared_room(batch_tokens: int) -> int:
    """Other requests wait for all of a batch, also those that interrupt a read-ahead."""
    return min(max(batch_tokens // 4, _FAST_BATCH_TOKENS), batch_tokens)


def compose(slots: Sequence[Slot], batch_tokens: int, padding_cells: int | None) -> list[Chunk]:
    """Replies and tool rounds go in whole. Long prefills take turns in the room that is left.

    `padding_cells` is given where attention pays for the unused cells at the end of its span, and
    says how many there are. A long prefill first fills them, so that its later pieces leave none.
    """
    chunks, prefills, room = [], [], batch_tokens
    for slot in sorted(slots, key=lambda slot: (slot.pending_tokens > 1, slot.last_batch)):
        if slot.pending_tokens > batch_tokens // 2 or slot.job.read_ahead:
            prefills.append(slot)
        elif (count := slot.next_stop - slot.position) <= room:
            chunks.append(Chunk(slot, slot.next_stop))
            room -= count

    if prefills:
        slot = prefills[0]
        if chunks or slot.job.read_ahead:
            room = min(room, _shared_room(batch_tokens))
        count = slot.next_stop - slot.position
        if padding_cells is None and count > room >= 2 * _FAST_BATCH_TOKENS:
            room = min(room, count - _FAST_BATCH_TOKENS)
        elif padding_cells and count > room == batch_tokens:
            room = min(room, padding_cells)
        if room:
            chunks.append(Chunk(slot, slot.position + min(count, room)))

    # llama.cpp evaluates recurrent sequences together only while their ids rise.
    return sorted(chunks, key=lambda chunk: chunk.slot.sequence.id)
