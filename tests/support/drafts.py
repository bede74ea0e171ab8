"""Drafts that a test chooses, in place of those that the text and the clock would give."""

import random

from strata.engine.drafts.costs import LearnedCurve, RunningMedian
from strata.engine.drafts.lengths import Choice, LengthRule
from strata.engine.drafts.planner import DraftPlanner
from strata.engine.drafts.sources import Source
from strata.engine.setup import options

WRONG_TOKEN = 999


def evaluate_every_proposal(monkeypatch):
    def choices(rule, offers, curve, room, last_size):
        share = max(min(room, len(curve) - 1), 0) // len(offers)
        lengths = [min(len(offer.chances), offer.most_tokens, share) for offer in offers]
        return [Choice(sum(lengths), lengths, len(offers) + sum(lengths), 1.0)]

    monkeypatch.setattr(LengthRule, "choices", choices)
    monkeypatch.setattr(LearnedCurve, "wants_plain_pass", False)


def as_on_a_gpu(monkeypatch, step_cost=0.05):
    """For engines that start from now on: a GPU's costs, whatever the clock says."""
    real_init = DraftPlanner.__init__
    monkeypatch.setattr(
        DraftPlanner, "__init__", lambda *given, **_: real_init(*given, on_gpu=True)
    )
    monkeypatch.setattr(options, "copies_on_device", lambda *_: True)
    monkeypatch.setattr(LearnedCurve, "note", lambda *_: None)
    monkeypatch.setattr(RunningMedian, "note", lambda self, _: setattr(self, "value", step_cost))


def dictate_drafts(monkeypatch, truth_of, *, wrong_share, longest=6):
    """`truth_of` gives a job's prompt with its reply. Drafts may run past its end."""
    dictate_proposals(monkeypatch, truth_of, wrong_share=wrong_share, longest=longest)
    evaluate_every_proposal(monkeypatch)


def dictate_proposals(monkeypatch, truth_of, *, wrong_share, longest=6):
    """The planner still chooses their lengths."""
    rng = random.Random(0)

    def propose(source, tokens, forced, most):
        length = min(rng.randint(1, longest), most)
        right = [*truth_of(source._job)[len(tokens) :], *[WRONG_TOKEN] * length][:length]
        draft = [WRONG_TOKEN if rng.random() < wrong_share else int(token) for token in right]
        return draft, [1.0] * length

    monkeypatch.setattr(Source, "propose", propose)
