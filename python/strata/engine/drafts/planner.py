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
from strata.engine.state.memory import Memory
from strata.engine.state.sequences import LiveSequences
from strata.engine.task import Run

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
        runs = [chunk.run for chunk in chunks]
        # Within one piece, a sliding window overwrites nothing that the first token still needs.
        room = min(self._memory.context.options.computed_tokens, self._live.free_cells)
        room = min(room - sum(run.pending_tokens for run in runs), self._most)
        drafts = self._fixed(runs, room) if self._memory.head_alone else self._chosen(runs, room)
        drafts = self._safe_to_roll_back(runs, drafts)
        return [replace(c, draft=d) if d else c for c, d in zip(chunks, drafts, strict=True)]

    @contextmanager
    def timing(self, chunks: Sequence[Chunk]) -> Iterator[None]:
        """Around the evaluation of any batch."""
        self._passes += 1
        step_seconds, self._step_seconds = self._step_seconds, None
        started_at = time.perf_counter()
        yield
        seconds = time.perf_counter() - started_at
        # A token without a row of logits, such as one that is replayed, costs less than a draft's.
        if self._is_for_replies(chunks) and all(c.run.pending_tokens == 1 for c in chunks):
            extra = sum(len(chunk.draft) for chunk in chunks)
            curve = self._costs.learned(len(chunks), self._live.used_cells)
            curve.note(self._passes, Pass(extra, seconds))
            if step_seconds is not None:
                self._step_costs[len(chunks)].note(step_seconds * curve.hoped[extra] / seconds)

    def _is_for_replies(self, chunks: Sequence[Chunk]) -> bool:
        """Whether drafts are on, and each chunk takes a reply to its next sample."""
        return self._most > 0 and all(
            chunk.run.task.is_replying and chunk.end == len(chunk.run.task.tokens)
            for chunk in chunks
        )

    def _safe_to_roll_back(self, runs: Sequence[Run], drafts: list[list[int]]) -> list[list[int]]:
        """llama.cpp computes sequences of unequal lengths in several pieces.

        A later piece with two of them may move the states of an earlier one, and leaves their
        earlier states behind: a rollback would then load another sequence's. So in a batch of
        three or more, all have one length, or only a draft with a shadow stays.
        """
        pairs = list(zip(runs, drafts, strict=True))
        rolls_back = [0 < len(d) <= self._memory.rollback_room(r.pending_tokens) for r, d in pairs]
        if len(runs) <= 2 or not any(rolls_back):
            return drafts
        size = min(run.pending_tokens + len(draft) for run, draft in pairs)
        if size > 1 and all(run.pending_tokens <= size for run in runs):
            return [draft[: size - run.pending_tokens] for run, draft in pairs]
        return [[] if is_short else d for d, is_short in zip(drafts, rolls_back, strict=True)]

    def _fixed(self, runs: Sequence[Run], room: int) -> list[list[int]]:
        depth = min(self._memory.head_tokens, room // len(runs))
        drafts = self._ask_head([run for run in runs if self._head_room(run)], depth)
        proposals = [(drafts.get(run, [])[: _room(run)], [1.0] * depth) for run in runs]
        offers = self._offers(runs, proposals)
        return [tokens[: len(o.chances)] for (tokens, _), o in zip(proposals, offers, strict=True)]

    def _chosen(self, runs: Sequence[Run], room: int) -> list[list[int]]:
        proposals = [self._propose(run, room) for run in runs]
        if any(run.task.job.is_seeded for run in runs):
            curve, step_cost = self._costs.fixed(len(runs)), TYPICAL_STEP_COST
        else:
            learned = self._costs.learned(len(runs), self._live.used_cells)
            curve, room = learned.hoped, 0 if learned.wants_plain_pass else room
            step_cost = self._step_costs[len(runs)].value
        if self._memory.head:
            proposals = self._with_head(runs, proposals, curve, room, step_cost)
        offers = self._offers(runs, proposals)
        lengths = choose_lengths(offers, curve, room, replays=self._memory.replays_drafts)
        return [tokens[:length] for (tokens, _), length in zip(proposals, lengths, strict=True)]

    def _with_head(
        self, runs: Sequence[Run], copies: list[Proposal], curve: Curve, room: int, step_cost: float
    ) -> list[Proposal]:
        """Its steps take time before the pass, so their number is chosen on its record alone."""
        hopes = {}
        for run, (_, chances) in zip(runs, copies, strict=True):
            run.task.head_acceptance.learn(run.task.tokens)
            hope = run.task.head_acceptance.chances(self._head_room(run))
            if sum(hope) > sum(chances):
                hopes[run] = hope

        def mixed(depth: int, drafts: dict[Run, list[int]] | None = None) -> list[Proposal]:
            def own(run: Run) -> Proposal:
                tokens = [0] * depth if drafts is None else drafts[run]
                return tokens, hopes[run][: len(tokens)]

            return [
                own(r) if depth and r in hopes else c for r, c in zip(runs, copies, strict=True)
            ]

        def rate(depth: int) -> float:
            offers, replays = self._offers(runs, mixed(depth)), self._memory.replays_drafts
            return best_choice(offers, curve, room, replays=replays, spent=depth * step_cost).rate

        depth = max(range(1 + max(map(len, hopes.values()), default=0)), key=rate)
        if not depth and any(
            r.task.head_acceptance.wants_probe(r.task.tokens, step_cost) for r in hopes
        ):
            # Once made, the guess is worth trying, if only to learn what that costs.
            if not self._knows_small_batches(runs):
                hopes = {run: [1.0] for run in hopes}
            depth = 1
        return mixed(depth, self._ask_head(list(hopes), depth))

    def _knows_small_batches(self, runs: Sequence[Run]) -> bool:
        curve = self._costs.learned(len(runs), self._live.used_cells)
        return any(run.task.job.is_seeded for run in runs) or curve.knows(
            min(len(runs), self._most)
        )

    def _ask_head(self, runs: Sequence[Run], depth: int) -> dict[Run, list[int]]:
        if not (runs and depth > 0 and (head := self._memory.head)):
            return {}
        for run in runs:
            head.catch_up(run.sequence.id, unless_short=True)
        started_at = time.perf_counter()
        drafts = head.draft({run.sequence.id: int(run.task.tokens[-1]) for run in runs}, depth)
        self._step_seconds = (time.perf_counter() - started_at) / depth
        for run in runs:
            run.task.head_acceptance.expect(run.task.tokens, drafts[run.sequence.id])
        return {run: drafts[run.sequence.id] for run in runs}

    def _head_room(self, run: Run) -> int:
        """It needs the model's hidden row for the token before the newest."""
        return min(self._memory.head_tokens, _room(run)) if run.pending_tokens == 1 else 0

    def _offers(self, runs: Sequence[Run], proposals: Sequence[Proposal]) -> list[Offer]:
        """Cut to what can be taken back. The shadows go to the most promising."""
        memory = self._memory
        offers = [
            Offer(
                chances[: len(tokens)], run.pending_tokens, memory.rollback_room(run.pending_tokens)
            )
            for run, (tokens, chances) in zip(runs, proposals, strict=True)
        ]
        if not memory.replays_drafts:
            return offers
        may_replay = [i for i, run in enumerate(runs) if memory.may_replay(run.sequence.id)]
        if len(may_replay) > memory.shadows:
            may_replay.sort(key=lambda i: -sum(offers[i].chances[offers[i].rollback_tokens :]))
        shadowed = may_replay[: memory.shadows]
        return [
            offer
            if i in shadowed
            else replace(offer, chances=offer.chances[: offer.rollback_tokens])
            for i, offer in enumerate(offers)
        ]

    def _propose(self, run: Run, most: int) -> Proposal:
        task = run.task
        task.source = task.source or self._sources.begin(task.job)
        if (most := min(most, _room(run))) <= 0:
            return [], []
        return task.source.propose(task.tokens, task.job.driver.forced(), most)


def _room(run: Run) -> int:
    """A checkpoint that is due must not have a draft in it."""
    return 0 if run.stops.positions() else max(run.task.room_tokens, 0)
