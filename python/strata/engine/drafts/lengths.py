"""How much of each proposal to evaluate: what gives the batch the most tokens a second.

A batch takes one of a few sizes, and a draft that is too short for it is padded. llama.cpp keeps
only the last pass's graph, so a change of size has a cost of its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from strata.engine.drafts.costs import Curve

# Chances and costs are estimates, so a draft has to promise this much more than none.
MARGIN = 1.04
# In tokens of the batch, or of each reply where all must have one length.
_SIZES = frozenset({2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256})
# A size is left once staying has cost so many changes: one to leave it, and some to come back.
_PATIENCE = 3.0


@dataclass(slots=True)
class Offer:
    # For each proposed token, that it and all before it are right.
    chances: Sequence[float]
    # The longest draft that the reply can take, with padding.
    most_tokens: int
    # The reply's tokens that are in the batch anyway.
    pending_tokens: int = 1
    # A draft no longer than this is taken back without a replay.
    rollback_tokens: int = 0


class Choice(NamedTuple):
    # The batch's tokens beyond one for each reply.
    size: int
    lengths: Sequence[int]
    expected_tokens: float
    # In plain passes.
    cost: float
    # How many steps the draft head runs for it.
    head_steps: int = 0

    @property
    def rate(self) -> float:
        return self.expected_tokens / self.cost


@dataclass(frozen=True, slots=True)
class LengthRule:
    # A wrong draft takes the whole pass back, and the next evaluates again what was right in it.
    replays: bool = False
    # All replies get one length. llama.cpp would run a recurrent model once for each length.
    is_even: bool = False

    def choices(
        self, offers: Sequence[Offer], curve: Curve, room: int, last_size: int = 0
    ) -> Iterator[Choice]:
        """One for each size. Each reply has an offer, and `room` is for all their drafts."""
        replies = len(offers)
        owed = sum(offer.pending_tokens for offer in offers) - replies
        lengths, tokens = [0] * replies, float(replies)
        yield Choice(owed, lengths.copy(), MARGIN * tokens, 1.0)
        order = self._order(offers, min(room, len(curve) - 1 - owed))
        replay_costs, replay_cost = [0.0] * replies, 0.0
        unplaced = sum(len(offer.chances) for offer in offers)
        for count, owner in enumerate(order, 1):
            offer, right = offers[owner], lengths[owner]
            chance = offer.chances[right] if right < len(offer.chances) else 0.0
            if self.replays:
                if right <= len(offer.chances):
                    is_first_wrong = (offer.chances[right - 1] if right else 1) - chance
                    replayed = min(offer.pending_tokens + right, len(curve) - 1)
                    replay_costs[owner] += is_first_wrong * (curve[replayed] - 1)
                if right >= offer.rollback_tokens:
                    replay_cost, replay_costs[owner] = replay_cost + replay_costs[owner], 0.0
            unplaced -= right < len(offer.chances)
            lengths[owner] += 1
            tokens += chance
            size = owed + count
            width, rest = divmod(replies + size, replies if self.is_even else 1)
            if not rest and (width in _SIZES or count == len(order)):
                # What is owed is paid either way, and makes no draft cheaper.
                cost = max(curve[count], 1 + curve[size] - curve[owed])
                if not self.is_even or all(o.pending_tokens <= width for o in offers):
                    yield Choice(size, lengths.copy(), tokens, cost + replay_cost)
                # Further padding pays only to keep a size, or where a larger batch costs less.
                if (
                    not unplaced
                    and size >= last_size
                    and curve[size] <= min(curve[size : size + 4])
                ):
                    return

    def _order(self, offers: Sequence[Offer], room: int) -> list[int]:
        """Whose draft each further token of the batch goes to."""
        if len(offers) == 1:
            return [0] * min(offers[0].most_tokens, room)
        if self.is_even:
            widest = min(offer.pending_tokens + offer.most_tokens for offer in offers)
            places = [
                (float(place), owner)
                for owner, offer in enumerate(offers)
                for place in range(offer.pending_tokens, min(widest, offer.pending_tokens + room))
            ]
            # Only whole widths, so that the last one that fits is a size too.
            spare = (sum(offer.pending_tokens for offer in offers) + room) % len(offers)
            return [owner for _, owner in sorted(places)[: max(room - spare, 0)]]
        # Chances fall along each proposal, so the likeliest tokens are a start of each.
        places = [
            (-chance, owner)
            for owner, offer in enumerate(offers)
            for chance in offer.chances[: offer.most_tokens]
        ]
        order = [owner for _, owner in sorted(places)]
        for owner, offer in enumerate(offers):
            order += [owner] * (offer.most_tokens - len(offer.chances))
        return order[: max(room, 0)]


class SteadySize:
    """Keeps the batch at one size until another would have saved more than changing costs."""

    def __init__(self) -> None:
        # None before the first pass, whose shape is new in any case.
        self.size: int | None = None
        # For each other size, the time that it would lately have saved, in plain passes.
        self._savings: dict[int, float] = {}

    def choose(self, choices: Sequence[Choice], change_cost: float) -> Choice:
        same = next((choice for choice in choices if choice.size == self.size), None)
        if same is not None:
            savings = {
                other.size: self._savings.get(other.size, 0.0)
                + same.cost
                - same.expected_tokens / other.rate
                for other in choices
            }
            self._savings = {size: saved for size, saved in savings.items() if saved > 0}
            enough = _PATIENCE * change_cost
            choices = [same, *(one for one in choices if savings[one.size] > enough)]
        best = max(choices, key=attrgetter("rate"))
        if best is not same:
            self.size, self._savings = best.size, {}
        return best
