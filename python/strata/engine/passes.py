"""One pass of the model: what goes into it, and what is left of it in each sequence."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter

from strata.engine.batching import Chunk, compose, image_chunk
from strata.engine.drafts.costs import Pass
from strata.engine.drafts.planner import DraftPlanner
from strata.engine.pass_clock import PassClock
from strata.engine.slot import Slot
from strata.engine.state.memory import Memory
from strata.engine.state.sequences import LiveSequences
from strata.llama.batch import Embedded
from strata.tokens import Logits


@dataclass(slots=True)
class Outcome:
    slot: Slot
    # Where the pass began, and the row that follows the slot's own tokens.
    start: int
    row: Logits | None
    # Each drafted token, with the row that follows it.
    draft: Sequence[tuple[int, Logits | None]] = ()
    accepted: int = 0


class Passes:
    def __init__(self, memory: Memory, live: LiveSequences, planner: DraftPlanner) -> None:
        self._memory, self._live, self._planner = memory, live, planner
        self.clock = PassClock(memory)
        self._last_arrivals: list[int] = []
        self._is_prefill_due = False

    def plan(self, slots: Sequence[Slot], parts: Mapping[Slot, Embedded]) -> Sequence[Chunk]:
        """`parts` are for the slots that have come to an image, once that is encoded."""
        batch_tokens = self.clock.batch_tokens
        pending = [slot.pending_tokens for slot in slots]
        if slots and all(slot.job.is_replying for slot in slots) and max(pending) == 1:
            in_order = sorted(slots, key=attrgetter("sequence.id"))
            chunks = [Chunk(slot, len(slot.job.tokens)) for slot in in_order]
            return self._planner.with_drafts(chunks, len(slots))
        at_text = [slot for slot in slots if not slot.image]
        # An image shares no batch, so it takes turns with the rest.
        if parts and (first := min([*parts, *at_text], key=lambda slot: slot.last_batch)) in parts:
            return [image_chunk(first, parts[first], batch_tokens, is_alone=len(slots) == 1)]
        # Flash attention skips the cells that are masked.
        pays = self._memory.is_on_host and self._memory.context.flash_attention == "off"
        chunks = compose(at_text, batch_tokens, self._live.padding_cells if pays else None)
        replies = [chunk for chunk in chunks if chunk.is_decode]
        if not replies:
            return chunks
        if len(replies) == len(chunks):
            return self._planner.with_drafts(replies, sum(pending))
        # A draft can be taken back only if its pass is one piece, so it takes turns with a prefill.
        if self._is_prefill_due:
            self._is_prefill_due = False
            return [chunk for chunk in chunks if not chunk.is_decode]
        drafted = self._planner.with_drafts(replies, sum(pending))
        self._is_prefill_due = any(chunk.draft for chunk in drafted)
        return drafted if self._is_prefill_due else chunks

    @contextmanager
    def drafting(self, chunks: Sequence[Chunk]) -> Iterator[None]:
        """Around `evaluate` and `settle`."""
        drafted = {chunk.slot.sequence.id: chunk.tokens for chunk in chunks if chunk.draft}
        try:
            for sequence, tokens in drafted.items():
                self._memory.before_draft(sequence, tokens)
            yield
        finally:
            for sequence in drafted:
                self._memory.after_draft(sequence)

    def evaluate(self, chunks: Sequence[Chunk]) -> list[Outcome]:
        """Each slot then stands at the end of its chunk, with any draft unaccounted for."""
        if (first := chunks[0]).part:
            self._memory.evaluate_image(first.image_span())
            outcome = Outcome(first.slot, first.slot.position, None)
            self._live.extend(first.slot.sequence, first.slot.job.tokens[: first.end])
            return [outcome]
        spans = [chunk.spans() for chunk in chunks]
        rows = self._memory.evaluate([span for own in spans for span in own])
        self._note_time(chunks, rows)
        outcomes, end = [], 0
        for chunk, own in zip(chunks, spans, strict=True):
            end += len(own)
            slot, (row, *later) = chunk.slot, rows[end - 1 - len(chunk.draft) : end]
            draft = list(zip(chunk.draft, later, strict=True)) if later else ()
            outcomes.append(Outcome(slot, slot.position, row, draft))
            self._live.extend(slot.sequence, slot.job.tokens[: chunk.end])
        return outcomes

    def _note_time(self, chunks: Sequence[Chunk], rows: Sequence[Logits | None]) -> None:
        arrivals = [chunk.slot.job.arrival for chunk in chunks]
        goes_on, self._last_arrivals = arrivals == self._last_arrivals, arrivals
        tokens = sum(chunk.tokens for chunk in chunks)
        is_decode = all(chunk.is_decode for chunk in chunks)
        shape = len(chunks), tokens, len(rows)
        self.clock.note(shape, tokens, is_decode=is_decode, goes_on=goes_on)
        if is_decode:
            timed = Pass(
                tokens - len(chunks), self._memory.context.last_seconds, self.clock.repeats
            )
            self._planner.note_decode(len(chunks), timed, has_all_rows=len(rows) == tokens)
        else:
            self._planner.note_prefill()

    def accept(self, outcome: Outcome) -> None:
        """The next token of its draft was sampled."""
        slot = outcome.slot
        outcome.accepted += 1
        self._live.extend(slot.sequence, slot.job.tokens[: slot.position + 1])

    def settle(self, outcome: Outcome) -> None:
        """Take back what is left of its draft, before anything is saved."""
        if outcome.accepted < len(outcome.draft):
            outcome.slot.reached = outcome.slot.position
            self._live.take_back(outcome.slot.sequence, outcome.start, outcome.slot.job.slices)
