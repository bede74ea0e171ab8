"""Replies that are drafted by the model's own head."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from strata.engine.drafts.head import Head
from strata.engine.setup import head_file
from strata.engine.setup.fit import fitted
from strata.engine.setup.fit.apply import choose, free_memory_of, shape_of
from strata.settings import MIB, Settings
from strata.system import machine
from tests.support.agent import WRITE_FILE
from tests.support.assets import scripted
from tests.support.cold import TOLERANCE, WITH_IDS, ColdModel
from tests.support.drafts import as_on_a_gpu
from tests.support.images import ColdVisionModel, counted, noise, part, seeing
from tests.support.protocols import CHAT, user
from tests.support.server import serve

FIXED = {"spec_type": "draft-mtp", "spec_draft_n_max": 3}


def chat(server, text="Take notes.", **fields):
    body = CHAT.body([user(text)], [WRITE_FILE]) | WITH_IDS | {"temperature": 0} | fields
    response = server.http.post(CHAT.path, json=body)
    assert response.is_success, response.text
    return response.json()


def ids_of(reply):
    return reply["choices"][0]["token_ids"]


@pytest.mark.parametrize(
    ("memory", "place"), [("hybrid", "inside"), ("hybrid", "alone"), ("glm", "inside")]
)
def test_the_reply_is_the_one_without_drafts(memory, place, caplog):
    model, head = (
        scripted(memory, head="inside" if place == "inside" else "none"),
        scripted(memory, head=place),
    )
    requests = [{}, {"text": "Others."}, {"text": "More.", "tool_choice": "required"}]
    with serve(model) as server:
        plain = [chat(server, **fields) for fields in requests]
    with serve(model, spec_draft_model=head, **FIXED) as server, ThreadPoolExecutor() as pool:
        drafted = [chat(server), *pool.map(lambda fields: chat(server, **fields), requests[1:])]
    assert ids_of(drafted[0]) == ids_of(plain[0])
    with closing(ColdModel(model)) as cold:
        for reply, other in zip(drafted, plain, strict=True):
            assert cold.error(reply) < TOLERANCE and len(ids_of(reply)) == len(ids_of(other))
            assert 20 < reply["timings"]["draft_n_accepted"] < reply["timings"]["draft_n"]
    assert "draft head" not in caplog.text


def test_it_drafts_after_an_image(caplog):
    model, projector = seeing("hybrid", head="inside")
    messages = [{"role": "user", "content": [part(noise(0)), "Look."]}]
    with (
        serve(model, **projector, **FIXED) as server,
        closing(ColdVisionModel(model, projector["mmproj"])) as cold,
    ):
        reply = chat(server, messages=messages)
        assert cold.error_with(reply, [noise(0)]) < TOLERANCE
    assert reply["timings"]["draft_n_accepted"] > 20 and "draft head" not in caplog.text


def on_a_made_up_machine(monkeypatch, step_cost, **shape):
    as_on_a_gpu(monkeypatch, step_cost)
    return serve(scripted(head="inside", **shape), spec_type="auto")


def test_with_a_head_most_passes_reuse_the_graph_of_the_one_before(monkeypatch):
    with on_a_made_up_machine(monkeypatch, step_cost=0.05, think_tokens=150) as server:
        timings = chat(server)["timings"]
        clock = server.service.engine._scheduler._passes.clock
    assert timings["draft_n_accepted"] > 0.3 * timings["predicted_n"]
    assert clock.reused_passes >= 0.8 * clock.passes


def test_auto_takes_the_head_for_new_text_and_a_long_match_for_a_copy(monkeypatch):
    asked = counted(monkeypatch, Head, "draft")
    with on_a_made_up_machine(monkeypatch, step_cost=0.05) as server:
        assert chat(server)["timings"]["draft_n_accepted"] > 20
        for_new_text = len(asked)
        timings = chat(server)["timings"]
    assert timings["draft_n_accepted"] > 0.8 * timings["predicted_n"]
    assert len(asked) - for_new_text < for_new_text / 4


def test_a_head_that_costs_too_much_falls_silent(monkeypatch):
    asked = counted(monkeypatch, Head, "draft")
    with on_a_made_up_machine(monkeypatch, step_cost=1.0) as server:
        chat(server)
    assert len(asked) <= 2


@pytest.mark.parametrize(
    ("model", "settings", "reason"),
    [
        (("hybrid", "none"), FIXED, "has no MTP head"),
        (("hybrid", "none"), {"spec_draft_model": ("attention", "none")}, "cannot drive"),
        (("hybrid", "none"), {"spec_draft_model": ("glm", "inside")}, "is for another model"),
        (("experts", "inside"), {}, "cannot drive scripted-experts.gguf (qwen35moe)"),
    ],
)
def test_a_head_that_cannot_be_used_gets_one_line(model, settings, reason, caplog, monkeypatch):
    monkeypatch.setattr(head_file, "_DRIVEN", head_file._DRIVEN - {"qwen35moe"})
    if other := settings.get("spec_draft_model"):
        settings = {"spec_draft_model": scripted(other[0], head=other[1])}
    with serve(scripted(model[0], head=model[1]), **{"spec_type": "auto"} | settings) as server:
        assert chat(server, max_tokens=4) and server.service.engine.memory.head is None
    [line] = [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    assert reason in line


def test_auto_leaves_out_a_head_that_does_not_fit(monkeypatch, caplog):
    settings = Settings(model=scripted(head="inside", vocabulary="starcoder"), ctx_size=4096)
    needed = choose(shape_of(settings, settings), settings, free_memory_of([], settings)).usage[
        "CPU"
    ]
    assert fitted(settings).spec_draft_model == settings.model
    monkeypatch.setattr(machine, "free_bytes", lambda: 513 * MIB + needed.total_bytes)
    assert fitted(settings).spec_draft_model is None
    assert "does not fit beside the model" in caplog.text
