"""How much of each proposal to evaluate: what gives the batch the most tokens a second."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strata.engine.drafts.costs import Curve

# Chances and costs are estimates, so a draft has to promise this much more than none.
MARGIN = 1.04


@dataclass(frozen=True, slots=True)
class Offer:
    # For each proposed token, that it and all before it are right.
    chances: Sequence[float]
    # The reply's tokens that are in the batch anyway.
    pending_tokens: int = 1


def choose_lengths(offers: Sequence[Offer], curve: Curve, room: int, *, replays: bool) -> list[int]:
    """One offer for each reply in the batch. `room` is for all their drafts together.

    With `replays`, a wrong draft takes the whole pass back, and the next evaluates again what was
    right in it.
    """
    owed = sum(offer.pending_tokens - 1 for offer in offers)
    room = min(room, len(curve) - 1 - owed)
    if room <= 0 or not any(offer.chances for offer in offers):
        return [0] * len(offers)
    chances = np.concatenate([offer.chances for offer in offers])
    # Chances fall along each proposal, so the likeliest tokens are a start of each.
    order = np.argsort(-chances, kind="stable")[:room]
    tokens = len(offers) + np.cumsum(chances[order])
    costs = curve[owed + 1 : owed + 1 + len(order)]
    if replays:
        costs = costs + np.cumsum(np.concatenate([_replay(o, curve) for o in offers])[order])
    rates = tokens / costs
    best = int(rates.argmax())
    if rates[best] < MARGIN * len(offers) / curve[owed]:
        return [0] * len(offers)
    owners = np.repeat(np.arange(len(offers)), [len(offer.chances) for offer in offers])
    return [int(count) for count in np.bincount(owners[order[: best + 1]], minlength=len(offers))]


def _replay(offer: Offer, curve: Curve) -> Curve:
    """What each token adds to the expected cost, by being the first that is wrong."""
    is_first_wrong = -np.diff([1.0, *offer.chances])
    replayed = offer.pending_tokens + np.arange(len(offer.chances))
    cost: Curve = is_first_wrong * (curve.take(replayed, mode="clip") - 1)
    return cost
