"""One pass of the model: what goes into it, and what is left of it in each sequence."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

from strata.engine.batching import Chunk, compose, image_chunk
from strata.engine.drafts.planner import DraftPlanner
from strata.engine.slot import Slot
from strata.engine.state.memory import Memory
from strata.engine.state.sequences import LiveSequences
from strata.llama.batch import Embedded, Span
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

    def plan(self, slots: Sequence[Slot], parts: Mapping[Slot, Embedded]) -> Sequence[Chunk]:
        """`parts` are for the slots that have come to an image, once that is encoded."""
        options, at_text = self._memory.context.options, [slot for slot in slots if not slot.image]
        # An image shares no batch, so it takes turns with the rest.
        if parts and (first := min([*parts, *at_text], key=lambda slot: slot.last_batch)) in parts:
            return [
                image_chunk(first, parts[first], options.batch_tokens, is_alone=len(slots) == 1)
            ]
        # Flash attention skips the cells that are masked.
        pays = self._memory.is_on_host and self._memory.context.flash_attention == "off"
        padding_cells = self._live.padding_cells if pays else None
        if not (chunks := compose(at_text, options.batch_tokens, padding_cells)):
            return []
        # A slot that is left out has been promised its cells.
        return self._planner.with_drafts(chunks) if len(chunks) == len(slots) else chunks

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
        spans: list[Span] = [span for chunk in chunks for span in chunk.spans()]
        with self._planner.timing(chunks):
            rows = iter(self._memory.evaluate(spans))
        outcomes = []
        for chunk in chunks:
            slot, (row, *later) = chunk.slot, islice(rows, 1 + len(chunk.draft))
            draft = list(zip(chunk.draft, later, strict=True))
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
