"""Drafts that a test chooses, in place of those that the text and the clock would give."""

import random

from strata.engine.drafts import planner
from strata.engine.drafts.costs import LearnedCurve
from strata.engine.drafts.sources import Source

WRONG_TOKEN = 999


def evaluate_every_proposal(monkeypatch):
    def choose_lengths(offers, curve, room, *, replays):
        share = max(min(room, len(curve) - 1), 0) // len(offers)
        return [min(len(offer.chances), share) for offer in offers]

    monkeypatch.setattr(planner, "choose_lengths", choose_lengths)
    monkeypatch.setattr(LearnedCurve, "wants_plain_pass", False)


def dictate_drafts(monkeypatch, truth_of, *, wrong_share, longest=6):
    """`truth_of` gives a job's prompt with its reply. Drafts may run past its end."""
    rng = random.Random(0)

    def propose(source, tokens, forced, most):
        length = min(rng.randint(1, longest), most)
        right = [*truth_of(source._job)[len(tokens) :], *[WRONG_TOKEN] * length][:length]
        draft = [WRONG_TOKEN if rng.random() < wrong_share else int(token) for token in right]
        return draft, [1.0] * length

    monkeypatch.setattr(Source, "propose", propose)
    evaluate_every_proposal(monkeypatch)
