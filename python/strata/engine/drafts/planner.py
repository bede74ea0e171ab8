"""Adds drafts to a batch, from the best source for each reply, and learns how long it took."""

import time
from collections import defaultdict
from collections.abc import Sequence
from operator import attrgetter

from strata.engine.batching import Chunk
from strata.engine.drafts.acceptance import TYPICAL_STEP_COST
from strata.engine.drafts.costs import CPU, GPU, Curve, Pass, PassCosts, RunningMedian
from strata.engine.drafts.lengths import Choice, LengthRule, Offer, SteadySize
from strata.engine.drafts.sources import Sources
from strata.engine.slot import Slot
from strata.engine.state.memory import Memory
from strata.engine.state.sequences import LiveSequences

Proposal = tuple[list[int], list[float]]


class DraftPlanner:
    def __init__(
        self, memory: Memory, live: LiveSequences, sources: Sources, *, on_gpu: bool
    ) -> None:
        self._memory, self._live = memory, live
        self._most = memory.draft_tokens
        self._sources = sources
        self._costs = PassCosts(self._most, GPU if on_gpu else CPU)
        replays = memory.replays_drafts
        self._rule = LengthRule(replays=replays, is_even=replays and on_gpu)
        # The replies whose batch has kept a steady size since the last prefill.
        self._arrivals: list[int] = []
        self._steady = SteadySize()
        # Of one step of the head, in plain passes, by the number of replies.
        self._step_costs: defaultdict[int, RunningMedian] = defaultdict(
            lambda: RunningMedian(TYPICAL_STEP_COST)
        )
        # In the pass that is being made.
        self._step_seconds: float | None = None
        self._passes = 0

    def with_drafts(self, chunks: Sequence[Chunk], promised_cells: int) -> Sequence[Chunk]:
        """Each chunk takes a reply to its next sample. Drafts get only cells that are spare."""
        if not self._most:
            return chunks
        slots = [chunk.slot for chunk in chunks]
        owed = sum(slot.pending_tokens for slot in slots) - len(slots)
        # Within one piece, a sliding window overwrites nothing that the first token still needs.
        room = self._memory.context.options.computed_tokens - len(slots) - owed
        room = min(room, self._live.free_cells - promised_cells, self._most)
        drafts = self._fixed(slots, room) if self._memory.head_alone else self._chosen(slots, room)
        if not (owed or any(drafts)):
            return chunks
        drafts = self._safe_to_roll_back(slots, drafts)
        # The number of rows is part of a batch's shape.
        all_rows = self._costs.device.is_gpu and owed + sum(map(len, drafts)) <= self._most
        return [
            Chunk(chunk.slot, chunk.end, draft, has_all_rows=all_rows)
            for chunk, draft in zip(chunks, drafts, strict=True)
        ]

    def forget(self, scope: bytes) -> None:
        """Drop the scope's text, some of which its user has deleted."""
        self._sources.forget(scope)

    def note_prefill(self) -> None:
        """The next pass has a new shape in any case."""
        self._passes += 1
        self._arrivals, self._step_seconds = [], None

    def note_decode(self, replies: int, timed: Pass, *, has_all_rows: bool) -> None:
        self._passes += 1
        step_seconds, self._step_seconds = self._step_seconds, None
        # A token without a row of logits, such as one that is replayed, costs less than a draft's.
        if self._most and has_all_rows:
            curve = self._costs.learned(replies, self._live.used_cells)
            curve.note(self._passes, timed)
            if step_seconds is not None:
                plain_seconds = timed.seconds / curve.hoped[timed.extra_tokens]
                self._step_costs[replies].note(step_seconds / plain_seconds)

    def _safe_to_roll_back(self, slots: Sequence[Slot], drafts: list[list[int]]) -> list[list[int]]:
        """llama.cpp computes sequences of unequal lengths in several pieces.

        A later piece with two of them may move the states of an earlier one, and leaves their
        earlier states behind: a rollback would then load another sequence's. So in a batch of
        three or more, all have one length, or only a draft with a shadow stays.
        """
        if len(slots) <= 2:
            return drafts
        pairs = list(zip(slots, drafts, strict=True))
        rolls_back = [0 < len(d) <= self._memory.rollback_room(s.pending_tokens) for s, d in pairs]
        if not any(rolls_back):
            return drafts
        size = min(slot.pending_tokens + len(draft) for slot, draft in pairs)
        if size > 1 and all(slot.pending_tokens <= size for slot in slots):
            return [draft[: size - slot.pending_tokens] for slot, draft in pairs]
        return [[] if is_short else d for d, is_short in zip(drafts, rolls_back, strict=True)]

    def _fixed(self, slots: Sequence[Slot], room: int) -> list[list[int]]:
        steps = min(self._memory.head_tokens, room // len(slots))
        drafts = self._ask_head([slot for slot in slots if self._head_room(slot)], steps)
        offers = self._offers(slots, [[1.0] * len(drafts.get(slot, ())) for slot in slots])
        return [
            drafts.get(slot, [])[: offer.most_tokens]
            for slot, offer in zip(slots, offers, strict=True)
        ]

    def _chosen(self, slots: list[Slot], room: int) -> list[list[int]]:
        if (arrivals := [slot.job.arrival for slot in slots]) != self._arrivals:
            self._arrivals, self._steady = arrivals, SteadySize()
        copies = [self._propose(slot, room) for slot in slots]
        chances = [chances for _, chances in copies]
        if self._steady.size == 0 and not (self._memory.head or any(chances)):
            return [[] for _ in slots]
        if any(slot.job.is_seeded for slot in slots):
            curve, change_cost = self._costs.fixed(len(slots)), self._costs.device.change_cost
        else:
            learned = self._costs.learned(len(slots), self._live.used_cells)
            curve, change_cost = learned.hoped, learned.change_cost
            room = 0 if learned.wants_plain_pass else room
        choices = self._choices(slots, chances, curve, room)
        hopes = self._hopes(slots, chances) if self._memory.head else {}
        if hopes:
            choices = self._with_head(slots, chances, hopes, choices, curve, room)
        choice = self._steady.choose(choices, change_cost)
        guesses = self._ask_head(list(hopes), choice.head_steps)
        return [
            _padded(guesses.get(slot, copy), length, slot)
            for slot, (copy, _), length in zip(slots, copies, choice.lengths, strict=True)
        ]

    def _choices(
        self, slots: Sequence[Slot], chances: Sequence[list[float]], curve: Curve, room: int
    ) -> list[Choice]:
        offers = self._offers(slots, chances)
        return list(self._rule.choices(offers, curve, room, self._steady.size or 0))

    def _hopes(self, slots: Sequence[Slot], copies: list[list[float]]) -> dict[Slot, list[float]]:
        """The chances of the head's tokens, for the replies where it promises more than a copy."""
        hopes = {}
        for slot, chances in zip(slots, copies, strict=True):
            slot.job.head_acceptance.learn(slot.job.tokens)
            hope = slot.job.head_acceptance.chances(self._head_room(slot))
            if sum(hope) > sum(chances):
                hopes[slot] = hope
        return hopes

    def _with_head(
        self,
        slots: Sequence[Slot],
        copies: list[list[float]],
        hopes: dict[Slot, list[float]],
        without: list[Choice],
        curve: Curve,
        room: int,
    ) -> list[Choice]:
        """Its steps take time before the pass, so their number is chosen on its record alone."""
        is_seeded = any(slot.job.is_seeded for slot in slots)
        step_cost = TYPICAL_STEP_COST if is_seeded else self._step_costs[len(slots)].value

        def after(steps: int, spent: float) -> list[Choice]:
            pairs = zip(slots, copies, strict=True)
            chances = [hopes[slot][:steps] if slot in hopes else copy for slot, copy in pairs]
            return [
                Choice(size, lengths, tokens, cost + spent, steps)
                for size, lengths, tokens, cost, _ in self._choices(slots, chances, curve, room)
            ]

        choices = without.copy()
        for steps in range(1, 1 + max(map(len, hopes.values()))):
            choices += after(steps, steps * step_cost)
        choices.sort(key=attrgetter("rate"))
        if not choices[-1].head_steps and any(
            slot.job.head_acceptance.wants_probe(slot.job.tokens, step_cost) for slot in hopes
        ):
            # Once made, the guess is worth trying, if only to learn what that costs.
            learned = self._costs.learned(len(slots), self._live.used_cells)
            if not (is_seeded or learned.has_timed_a_draft):
                hopes = {slot: [1.0] for slot in hopes}
            return after(1, 0.0)
        return list({choice.size: choice for choice in choices}.values())

    def _ask_head(self, slots: Sequence[Slot], steps: int) -> dict[Slot, list[int]]:
        if not (slots and steps > 0 and (head := self._memory.head)):
            return {}
        for slot in slots:
            head.catch_up(slot.sequence.id, unless_short=True)
        started_at = time.perf_counter()
        drafts = head.draft({slot.sequence.id: int(slot.job.tokens[-1]) for slot in slots}, steps)
        self._step_seconds = (time.perf_counter() - started_at) / steps
        for slot in slots:
            slot.job.head_acceptance.expect(slot.job.tokens, drafts[slot.sequence.id])
        return {slot: drafts[slot.sequence.id] for slot in slots}

    def _head_room(self, slot: Slot) -> int:
        """It needs the model's hidden row for the token before the newest."""
        return min(self._memory.head_tokens, _room(slot)) if slot.pending_tokens == 1 else 0

    def _offers(self, slots: Sequence[Slot], chances: Sequence[list[float]]) -> list[Offer]:
        """Limited to what can be taken back. The shadows go to the most promising."""
        memory = self._memory
        offers = [
            Offer(own, _room(slot), slot.pending_tokens, memory.rollback_room(slot.pending_tokens))
            for slot, own in zip(slots, chances, strict=True)
        ]
        if memory.replays_drafts:
            may_replay = [i for i, slot in enumerate(slots) if memory.may_replay(slot.sequence.id)]
            if len(may_replay) > memory.replay_count:
                may_replay.sort(key=lambda i: -sum(offers[i].chances[offers[i].rollback_tokens :]))
            for index, offer in enumerate(offers):
                if index not in may_replay[: memory.replay_count]:
                    offer.most_tokens = min(offer.most_tokens, offer.rollback_tokens)
        return offers

    def _propose(self, slot: Slot, most: int) -> Proposal:
        job = slot.job
        job.source = job.source or self._sources.begin(job)
        if (most := min(most, _room(slot))) <= 0:
            return [], []
        return job.source.propose(job.tokens, job.driver.forced(), most)


def _room(slot: Slot) -> int:
    """A checkpoint that is due must not have a draft in it."""
    return 0 if slot.stops.positions() else max(slot.job.room_tokens, 0)


def _padded(tokens: list[int], length: int, slot: Slot) -> list[int]:
    """With one token over and over, which should wake few more experts."""
    if len(tokens) >= length:
        return tokens[:length]
    return tokens + [int(slot.job.tokens[-1])] * (length - len(tokens))
