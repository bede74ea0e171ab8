"""Conversations with images, changed at random, against a cold read by mtmd's own helper."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from PIL.Image import Image

from strata.llama.context import Context
from tests.support.cold import TOLERANCE, WITH_IDS
from tests.support.drafts import evaluate_every_proposal
from tests.support.images import ColdVisionModel, noise, part, seeing
from tests.support.server import serve
from tests.support.sweeps import full_only

PICTURES = [noise(0), noise(1), noise(2, 64, 160), noise(3, 256, 144)]
WORDS = ["red", "green", "lamp", "river", "stone", "cloud"]


def ask(server, turns):
    """`turns` are lists of words and pictures from the user, with the model's text between."""
    messages = [
        {"role": "assistant", "content": turn}
        if isinstance(turn, str)
        else {"role": "user", "content": [part(i) if isinstance(i, Image) else i for i in turn]}
        for turn in turns
    ]
    body = {"messages": messages, "max_tokens": 10, "temperature": 0} | WITH_IDS
    response = server.http.post("/v1/chat/completions", json=body)
    assert response.is_success, response.text
    return response.json()


def pictures_in(turns):
    return [item for turn in turns for item in turn if isinstance(item, Image)]


def varied(rng, turns):
    """Go on, retry, fork, or change an earlier image."""

    def new_turn():
        text = " ".join(rng.choices(WORDS, k=rng.choice([2, 30])))
        return [rng.choice([text, *PICTURES]), text]

    kind = rng.choice(["go on", "go on", "retry", "fork", "edit"])
    if kind == "fork" or len(turns) > 7:
        return [*turns[: 2 * rng.randrange(min(len(turns) // 2 + 1, 3))], new_turn()]
    if kind == "edit" and (old := pictures_in(turns)):
        gone, new = rng.choice(old), rng.choice(["[removed]", *PICTURES])
        return [t if isinstance(t, str) else [new if i is gone else i for i in t] for t in turns]
    return turns if kind == "retry" else [*turns, "Seen.", [rng.choice(PICTURES), *new_turn()]]


@pytest.mark.parametrize(
    ("memory", "snapshots"),
    [
        ("hybrid", "layers"),
        ("sliding", "layers"),
        pytest.param("attention", "layers", marks=full_only),
        pytest.param("hybrid", "whole", marks=full_only),
    ],
)
def test_any_mix_gives_the_logits_of_a_cold_read(memory, snapshots, tmp_path, monkeypatch):
    evaluate_every_proposal(monkeypatch)
    model, projector = seeing(memory)
    rng, known, timings = random.Random(memory + snapshots), [[[PICTURES[3], "Look."]]], []
    settings = {"ctx_size": 1024, "batch_size": 64, "checkpoint_every": 100, "spec_type": "auto"}
    settings |= {"cache_dir": tmp_path, "snapshots": snapshots}
    with closing(ColdVisionModel(model, projector["mmproj"])) as cold:
        # Each server finds the last one's state on disk, and the last has too little room.
        for ram_mib, disk_mib in ((64, 64), (2, 64), (1, 2)):
            budgets = {"cache_ram_mib": ram_mib, "cache_disk_mib": disk_mib}
            with (
                serve(model, **projector, **settings, **budgets) as server,
                ThreadPoolExecutor() as pool,
            ):
                for count in (1, 3, 2):
                    asked = [varied(rng, rng.choice(known[-4:])) for _ in range(count)]
                    replies = list(pool.map(lambda turns: ask(server, turns), asked))
                    for turns, reply in zip(asked, replies, strict=True):
                        assert cold.error_with(reply, pictures_in(turns)) < TOLERANCE
                    known += asked
                    timings += (reply["timings"] for reply in replies)
        other = PICTURES[1:2]
        with serve(model, **projector) as server:
            assert cold.error_with(ask(server, [[PICTURES[0], "Look."]]), other) > 2 * TOLERANCE
    total = {name: sum(one[name] for one in timings) for name in timings[0]}
    assert total["cache_n"] > 300
    assert 0 < total["draft_n_accepted"] < total["draft_n"]


@pytest.mark.parametrize("memory", ["hybrid", pytest.param("attention", marks=full_only)])
def test_an_image_longer_than_a_segment_is_restored(memory, tmp_path):
    model, projector = seeing(memory)
    large = noise(0, 768, 704)
    for question in ("One?", "Two?"):
        with serve(
            model, **projector, cache_dir=tmp_path, cache_disk_mib=64, ctx_size=4400
        ) as server:
            reply = ask(server, [[large], "Seen.", [question]])
    assert reply["timings"]["cache_n"] > 48 * 44
    with closing(ColdVisionModel(model, projector["mmproj"])) as cold:
        assert cold.error_with(reply, [large]) < TOLERANCE


@pytest.mark.parametrize("memory", ["hybrid", "attention"])
def test_a_request_that_ends_inside_an_image_leaves_sound_state(memory, monkeypatch):
    model, projector = seeing(memory)
    turns, decode = [[" ".join(WORDS * 10), PICTURES[3], "Look."]], Context.decode_image
    with serve(model, **projector, batch_size=64) as server:

        def cancelling(context, span):
            decode(context, span)
            engine = server.service.engine
            engine.cancel(engine._scheduler.jobs[0])

        with monkeypatch.context() as patch, pytest.raises(AssertionError, match="cancelled"):
            patch.setattr(Context, "decode_image", cancelling)
            ask(server, turns)
        reply = ask(server, turns)
    start = next(index for index, token in enumerate(reply["prompt_token_ids"]) if token < 0)
    assert start - 2 <= reply["timings"]["cache_n"] <= start
    with closing(ColdVisionModel(model, projector["mmproj"])) as cold:
        assert cold.error_with(reply, PICTURES[3:]) < TOLERANCE
