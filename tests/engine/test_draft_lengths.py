"""The rule for a draft's length, on made-up machines."""

import random

import numpy as np
import pytest

from strata.engine.drafts import costs
from strata.engine.drafts.costs import Pass, PassCosts
from strata.engine.drafts.lengths import LengthRule, Offer, SteadySize

EXTRA = np.arange(64)
GPU = 1 + 0.03 * EXTRA
# A batch of four is cheaper than one of three.
CPU = np.interp(EXTRA + 1, [1, 2, 3, 4, 5, 8, 16, 64], [1, 1.7, 2.1, 1.5, 2.2, 2.8, 3.7, 14])
NO_GAIN = 1.0 + EXTRA


def offer(rate, length=63, pending_tokens=1):
    return Offer((rate ** np.arange(1, length + 1)).tolist(), 63, pending_tokens)


def choose_lengths(offers, curve, room, *, replays):
    choices = LengthRule(replays=replays).choices(offers, curve, room)
    return SteadySize().choose(list(choices), 0).lengths


@pytest.mark.parametrize(
    ("rate", "curve", "length"), [(0.3, CPU, 0), (0.6, CPU, 3), (0.97, CPU, 15), (0.3, GPU, 2)]
)
def test_it_takes_the_length_with_the_most_tokens_a_second(rate, curve, length):
    assert choose_lengths([offer(rate)], curve, 63, replays=False) == [length]


def test_replies_share_the_batch_by_their_chances():
    offers = [offer(0.05), offer(0.99), offer(0.9, length=0), offer(0.98, length=3)]
    assert choose_lengths(offers, GPU, 10, replays=False) == [0, 7, 0, 3]


def test_a_memory_that_replays_drafts_less_and_not_at_all_when_far_behind():
    def length(replays, pending_tokens=1):
        return choose_lengths([offer(0.8, 63, pending_tokens)], GPU, 63, replays=replays)[0]

    assert length(False) > length(True) > length(True, 64) == 0


def test_tokens_that_are_owed_make_no_draft_look_cheaper():
    steep_at_first = np.minimum(NO_GAIN, 1.9 + 0.05 * EXTRA)
    assert choose_lengths([offer(0.4, 63, 5)], steep_at_first, 63, replays=True) == [0]


def test_a_short_draft_is_padded_to_a_size_that_costs_less():
    assert choose_lengths([Offer([0.99, 0.98], 63)], CPU, 63, replays=False) == [3]
    assert choose_lengths([Offer([0.99, 0.98], 2)], CPU, 63, replays=False) == [2]


@pytest.mark.parametrize("seed", range(20))
def test_every_choice_keeps_within_the_limits_and_even_ones_have_one_length(seed):
    rng = random.Random(seed)
    for _ in range(50):
        offers = [
            offer(rng.random(), rng.choice([0, 3, 63]), rng.choice([1, 1, 2, 9]))
            for _ in range(rng.randint(1, 4))
        ]
        for one in offers:
            one.most_tokens = rng.choice([0, 3, 20, 1000, 1000])
        rule, room = LengthRule(replays=True, is_even=seed % 2 == 1), rng.randint(-2, 63)
        for choice in list(rule.choices(offers, GPU, room, rng.choice([0, 63])))[1:]:
            pairs = list(zip(offers, choice.lengths, strict=True))
            widths = [one.pending_tokens + length for one, length in pairs]
            assert all(length <= one.most_tokens for one, length in pairs)
            assert sum(choice.lengths) <= room and sum(widths) - len(widths) == choice.size < 64
            assert len(set(widths)) == 1 or not rule.is_even


def test_a_size_is_kept_through_a_poor_offer_and_left_for_a_long_copy():
    steady, sizes = SteadySize(), []
    for rate in [0.6] * 5 + [0.05, 0.6] * 5 + [0.99] * 4 + [0.0] * 5:
        choices = LengthRule().choices([offer(rate)], GPU, 63, steady.size or 0)
        sizes.append(steady.choose(list(choices), costs.GPU.change_cost).size)
    assert sizes[:15] == [5] * 15 and sizes[18] >= 31 and sizes[-1] == 0


@pytest.mark.parametrize("machine", [GPU, CPU, NO_GAIN], ids=["gpu", "cpu", "no gain"])
@pytest.mark.parametrize("device", [costs.GPU, costs.CPU], ids=["as gpu", "as cpu"])
def test_it_learns_a_machine_whose_speed_drifts_and_whose_first_passes_are_cold(machine, device):
    rng, steady, curve = random.Random(0), SteadySize(), PassCosts(63, device).learned(1, 1000)
    offers = [offer(rate) for rate in (0.05, 0.2, 0.3, 0.5, 0.6, 0.8, 0.95)]
    cold_cost = 0.4 if device.is_gpu else 0.01
    speed, spent, least = 1.0, 0, 0
    repeats = repeats_at_best = last_best = 0
    for number in range(4000 if device.is_gpu else 1500):
        # A GPU's sizes can only follow stretches of like text.
        if not device.is_gpu or number % 50 == 0:
            given = rng.choice(offers)
        last_size, room = steady.size, 0 if curve.wants_plain_pass else 63
        choices = LengthRule().choices([given], curve.hoped, room, last_size or 0)
        length = steady.choose(list(choices), curve.change_cost).size
        repeats = repeats + 1 if length == last_size else 0
        speed = min(max(speed * rng.uniform(0.95, 1.05), 0.5), 2)
        noise = rng.uniform(0.9, 1.1) * (3 if rng.random() < 0.02 else 1)
        cost = machine[length] + cold_cost * (repeats < device.cold_passes)
        curve.note(number, Pass(length, cost * speed * noise, repeats))
        tokens = 1 + np.cumsum([0, *given.chances])
        spent += cost / tokens[length]
        best = (machine / tokens).argmin()
        repeats_at_best = repeats_at_best + 1 if best == last_best else 0
        least += (machine[best] + cold_cost * (repeats_at_best < device.cold_passes)) / tokens[best]
        last_best = best
    assert spent < 1.05 * least
    assert not (device.is_gpu and machine is GPU) or 0.5 < curve.change_cost < 1.1
