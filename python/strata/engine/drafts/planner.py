"""Adds drafts to a batch, from the best source for each reply, and learns how long it took."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from strata.engine.batching import Chunk
from strata.engine.drafts.acceptance import TYPICAL_STEP_COST, StepCost
from strata.engine.drafts.costs import Curve, Pass, PassCosts
from strata.engine.drafts.lengths import Offer, best_choice, choose_lengths
from strata.engine.drafts.sources import Sources
from strata.engine.slot import Slot
from strata.engine.state.memory import Memory
from strata.engine.state.sequences import LiveSequences

Proposal = tuple[list[int], list[float]]


class DraftPlanner:
    def __init__(self, memory: Memory, live: LiveSequences, *, on_gpu: bool) -> None:
        self._memory, self._live = memory, live
        self._most = memory.draft_tokens
        self._sources = Sources()
        self._costs = PassCosts(self._most, on_gpu=on_gpu)
        self._step_costs: defaultdict[int, StepCost] = defaultdict(StepCost)
        # Of the head, in the pass that is being made.
        self._step_seconds: float | None = None
        self._passes = 0

    def with_drafts(self, chunks: Sequence[Chunk]) -> Sequence[Chunk]:
        if not self._is_for_replies(chunks):
            return chunks
        slots = [chunk.slot for chunk in chunks]
        # Within one piece, a sliding window overwrites nothing that the first token still needs.
        room = min(self._memory.context.options.computed_tokens, self._live.free_cells)
        room = min(room - sum(slot.pending_tokens for slot in slots), self._most)
        drafts = self._fixed(slots, room) if self._memory.head_alone else self._chosen(slots, room)
        drafts = self._safe_to_roll_back(slots, drafts)
        return [replace(c, draft=d) if d else c for c, d in zip(chunks, drafts, strict=True)]

    def forget(self, scope: bytes) -> None:
        """Drop the scope's text, some of which its user has deleted."""
        self._sources.forget(scope)

    @contextmanager
    def timing(self, chunks: Sequence[Chunk]) -> Iterator[None]:
        """Around the evaluation of any batch."""
        self._passes += 1
        step_seconds, self._step_seconds = self._step_seconds, None
        started_at = time.perf_counter()
        yield
        seconds = time.perf_counter() - started_at
        # A token without a row of logits, such as one that is replayed, costs less than a draft's.
        if self._is_for_replies(chunks) and all(c.slot.pending_tokens == 1 for c in chunks):
            extra = sum(len(chunk.draft) for chunk in chunks)
            curve = self._costs.learned(len(chunks), self._live.used_cells)
            curve.note(self._passes, Pass(extra, seconds))
            if step_seconds is not None:
                self._step_costs[len(chunks)].note(step_seconds * curve.hoped[extra] / seconds)

    def _is_for_replies(self, chunks: Sequence[Chunk]) -> bool:
        """Whether drafts are on, and each chunk takes a reply to its next sample."""
        return self._most > 0 and all(
            chunk.slot.job.is_replying and chunk.end == len(chunk.slot.job.tokens)
            for chunk in chunks
        )

    def _safe_to_roll_back(self, slots: Sequence[Slot], drafts: list[list[int]]) -> list[list[int]]:
        """llama.cpp computes sequences of unequal lengths in several pieces.

        A later piece with two of them may move the states of an earlier one, and leaves their
        earlier states behind: a rollback would then load another sequence's. So in a batch of
        three or more, all have one length, or only a draft with a shadow stays.
        """
        pairs = list(zip(slots, drafts, strict=True))
        rolls_back = [0 < len(d) <= self._memory.rollback_room(r.pending_tokens) for r, d in pairs]
        if len(slots) <= 2 or not any(rolls_back):
            return drafts
        size = min(slot.pending_tokens + len(draft) for slot, draft in pairs)
        if size > 1 and all(slot.pending_tokens <= size for slot in slots):
            return [draft[: size - slot.pending_tokens] for slot, draft in pairs]
        return [[] if is_short else d for d, is_short in zip(drafts, rolls_back, strict=True)]

    def _fixed(self, slots: Sequence[Slot], room: int) -> list[list[int]]:
        depth = min(self._memory.head_tokens, room // len(slots))
        drafts = self._ask_head([slot for slot in slots if self._head_room(slot)], depth)
        proposals = [(drafts.get(slot, [])[: _room(slot)], [1.0] * depth) for slot in slots]
        offers = self._offers(slots, proposals)
        return [tokens[: len(o.chances)] for (tokens, _), o in zip(proposals, offers, strict=True)]

    def _chosen(self, slots: Sequence[Slot], room: int) -> list[list[int]]:
        proposals = [self._propose(slot, room) for slot in slots]
        if any(slot.job.is_seeded for slot in slots):
            curve, step_cost = self._costs.fixed(len(slots)), TYPICAL_STEP_COST
        else:
            learned = self._costs.learned(len(slots), self._live.used_cells)
            curve, room = learned.hoped, 0 if learned.wants_plain_pass else room
            step_cost = self._step_costs[len(slots)].value
        if self._memory.head:
            proposals = self._with_head(slots, proposals, curve, room, step_cost)
        offers = self._offers(slots, proposals)
        lengths = choose_lengths(offers, curve, room, replays=self._memory.replays_drafts)
        return [tokens[:length] for (tokens, _), length in zip(proposals, lengths, strict=True)]

    def _with_head(
        self,
        slots: Sequence[Slot],
        copies: list[Proposal],
        curve: Curve,
        room: int,
        step_cost: float,
    ) -> list[Proposal]:
        """Its steps take time before the pass, so their number is chosen on its record alone."""
        hopes = {}
        for slot, (_, chances) in zip(slots, copies, strict=True):
            slot.job.head_acceptance.learn(slot.job.tokens)
            hope = slot.job.head_acceptance.chances(self._head_room(slot))
            if sum(hope) > sum(chances):
                hopes[slot] = hope

        def mixed(depth: int, drafts: dict[Slot, list[int]] | None = None) -> list[Proposal]:
            def own(slot: Slot) -> Proposal:
                tokens = [0] * depth if drafts is None else drafts[slot]
                return tokens, hopes[slot][: len(tokens)]

            return [
                own(r) if depth and r in hopes else c for r, c in zip(slots, copies, strict=True)
            ]

        def rate(depth: int) -> float:
            offers, replays = self._offers(slots, mixed(depth)), self._memory.replays_drafts
            return best_choice(offers, curve, room, replays=replays, spent=depth * step_cost).rate

        depth = max(range(1 + max(map(len, hopes.values()), default=0)), key=rate)
        if not depth and any(
            r.job.head_acceptance.wants_probe(r.job.tokens, step_cost) for r in hopes
        ):
            # Once made, the guess is worth trying, if only to learn what that costs.
            if not self._knows_small_batches(slots):
                hopes = {slot: [1.0] for slot in hopes}
            depth = 1
        return mixed(depth, self._ask_head(list(hopes), depth))

    def _knows_small_batches(self, slots: Sequence[Slot]) -> bool:
        curve = self._costs.learned(len(slots), self._live.used_cells)
        return any(slot.job.is_seeded for slot in slots) or curve.knows(min(len(slots), self._most))

    def _ask_head(self, slots: Sequence[Slot], depth: int) -> dict[Slot, list[int]]:
        if not (slots and depth > 0 and (head := self._memory.head)):
            return {}
        for slot in slots:
            head.catch_up(slot.sequence.id, unless_short=True)
        started_at = time.perf_counter()
        drafts = head.draft({slot.sequence.id: int(slot.job.tokens[-1]) for slot in slots}, depth)
        self._step_seconds = (time.perf_counter() - started_at) / depth
        for slot in slots:
            slot.job.head_acceptance.expect(slot.job.tokens, drafts[slot.sequence.id])
        return {slot: drafts[slot.sequence.id] for slot in slots}

    def _head_room(self, slot: Slot) -> int:
        """It needs the model's hidden row for the token before the newest."""
        return min(self._memory.head_tokens, _room(slot)) if slot.pending_tokens == 1 else 0

    def _offers(self, slots: Sequence[Slot], proposals: Sequence[Proposal]) -> list[Offer]:
        """Cut to what can be taken back. The shadows go to the most promising."""
        memory = self._memory
        offers = [
            Offer(
                chances[: len(tokens)],
                slot.pending_tokens,
                memory.rollback_room(slot.pending_tokens),
            )
            for slot, (tokens, chances) in zip(slots, proposals, strict=True)
        ]
        if not memory.replays_drafts:
            return offers
        may_replay = [i for i, slot in enumerate(slots) if memory.may_replay(slot.sequence.id)]
        if len(may_replay) > memory.shadows:
            may_replay.sort(key=lambda i: -sum(offers[i].chances[offers[i].rollback_tokens :]))
        shadowed = may_replay[: memory.shadows]
        return [
            offer
            if i in shadowed
            else replace(offer, chances=offer.chances[: offer.rollback_tokens])
            for i, offer in enumerate(offers)
        ]

    def _propose(self, slot: Slot, most: int) -> Proposal:
        job = slot.job
        job.source = job.source or self._sources.begin(job)
        if (most := min(most, _room(slot))) <= 0:
            return [], []
        return job.source.propose(job.tokens, job.driver.forced(), most)


def _room(slot: Slot) -> int:
    """A checkpoint that is due must not have a draft in it."""
    return 0 if slot.stops.positions() else max(slot.job.room_tokens, 0)
