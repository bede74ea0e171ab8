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

_BY_SEQUENCE = attrgetter("slot.sequence.id")


@dataclass(slots=True)
class Outcome:
    slot: Slot
    # Where the pass began, and the row that follows the slot's own tokens.
    start: int
    row: Logits | None
    # Each drafted token, with the row that follows it.
    draft: Sequence[tuple[int, Logits]] = ()
    accepted: int = 0


class Passes:
    def __init__(self, memory: Memory, live: LiveSequences, planner: DraftPlanner) -> None:
        self._memory, self._live, self._planner = memory, live, planner
        self.clock = PassClock(memory)
        self._is_prefill_due = False

    @property
    def last_seconds(self) -> float:
        return self._memory.context.last_seconds

    def plan(self, slots: Sequence[Slot], parts: Mapping[Slot, Embedded]) -> Sequence[Chunk]:
        """`parts` are for the slots that have come to an image, once that is encoded."""
        # Nearly every pass: each slot decodes one token.
        chunks = [
            Chunk(s, len(s.job.tokens))
            for s in slots
            if s.job.is_replying and s.pending_tokens == 1
        ]
        if len(chunks) == len(slots) > 0:
            chunks.sort(key=_BY_SEQUENCE)
            return self._planner.with_drafts(chunks, len(slots))
        pending, is_seeded = [s.pending_tokens for s in slots], any(s.job.is_seeded for s in slots)
        batch_tokens = self.clock.untimed_batch_tokens if is_seeded else self.clock.batch_tokens
        at_text = [slot for slot in slots if not slot.image]
        # An image shares no batch, so it takes turns with the rest.
        if parts and (first := min([*parts, *at_text], key=lambda slot: slot.last_batch)) in parts:
            return [image_chunk(first, parts[first], batch_tokens, is_alone=len(slots) == 1)]
        # Flash attention skips the cells that are masked.
        pays = self._memory.is_on_host and self._memory.context.flash_attention == "off"
        chunks = compose(at_text, batch_tokens, self._live.padding_cells if pays else None)
        if chunks and self._memory.needs_even_batches:
            length = min(chunks, key=lambda chunk: chunk.slot.last_batch).tokens
            chunks = [chunk for chunk in chunks if chunk.tokens == length]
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
        spans = [chunk.span() for chunk in chunks]
        rows = self._memory.evaluate(spans)
        arrivals = [chunk.slot.job.arrival for chunk in chunks]
        tokens = sum(len(span.tokens) for span in spans)
        is_decode = all(chunk.is_decode for chunk in chunks)
        self.clock.note(arrivals, tokens, len(rows), is_decode=is_decode)
        if is_decode:
            timed = Pass(tokens - len(chunks), self.last_seconds, self.clock.repeats)
            self._planner.note_decode(len(chunks), timed, has_all_rows=len(rows) == tokens)
        else:
            self._planner.note_prefill()
        outcomes, end = [], 0
        for chunk, span in zip(chunks, spans, strict=True):
            slot, end = chunk.slot, end + span.outputs
            drafted = end - len(chunk.draft)
            draft = list(zip(chunk.draft, rows[drafted:end], strict=True))
            row = rows[drafted - 1] if span.outputs else None
            outcomes.append(Outcome(slot, slot.position, row, draft))
            self._live.extend(slot.sequence, slot.job.tokens[: chunk.end])
        return outcomes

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
