"""Taking drafts back, on each kind of memory."""

from itertools import pairwise

import numpy as np
import pytest

from strata.engine.drafts import sources
from strata.engine.setup import options
from strata.engine.state.memory import Memory
from strata.llama.context import Context
from strata.tokens import Step
from tests.conftest import ON_DEVICE
from tests.engine.rig import MEMORIES, join, words
from tests.engine.test_properties import what_follows
from tests.support.drafts import (
    as_on_a_gpu,
    dictate_drafts,
    dictate_proposals,
    evaluate_every_proposal,
)
from tests.support.sweeps import sweep

every_memory = pytest.mark.parametrize("memory", MEMORIES)


def write(rig, prompt, reply, **fields):
    rig.batches.clear()
    client = rig.submit(prompt, reply, **fields)
    rig.wait()
    return client


@every_memory
@pytest.mark.parametrize("wrong_share", [0, 0.3, 1])
def test_the_saved_state_is_that_of_the_sampled_tokens(start, memory, wrong_share, monkeypatch):
    rig = start(memory, spec_type="auto", parallel=1)
    dictate_drafts(monkeypatch, what_follows, wrong_share=wrong_share)
    first = write(rig, words(300, 1), words(40, 2))
    assert first.drafted_tokens >= 20
    assert (first.accepted_tokens > 0) == (wrong_share < 1)
    assert len(rig.batches) < 15 or wrong_share
    # So that the next round comes from the store.
    rig.ask(words(20, 3))
    second = rig.ask(join(first.tokens, words(5, 4)))
    assert second.read == 5
    rig.assert_exact(first, second)


@pytest.mark.parametrize("memory", ["hybrid", "sliding"])
def test_a_checkpoint_inside_a_draft_lands_at_its_position(start, memory, monkeypatch):
    rig = start(memory, spec_type="auto", live_ckpt_min=4)
    dictate_drafts(monkeypatch, what_follows, wrong_share=0, longest=60)
    reply = [Step([int(token)], 1 if n == 9 else None) for n, token in enumerate(words(30, 2))]
    first = write(rig, words(300, 1), reply)
    edited = rig.ask(join(first.tokens[:310], words(5, 3)))
    assert edited.read == 5
    rig.assert_exact(edited)


@every_memory
def test_a_cancelled_reply_keeps_what_was_right_in_a_draft(start, memory, monkeypatch):
    rig = start(memory, spec_type="auto")
    dictate_drafts(monkeypatch, what_follows, wrong_share=0.5)
    with rig.together():
        first = rig.submit(words(50, 1), words(100, 2))
        rig.at_batch(8, lambda: rig.engine.cancel(first.job))
    second = rig.ask(join(first.tokens, words(5, 3)))
    assert second.read == 1 + 5
    rig.assert_exact(second)


@pytest.mark.parametrize("memory", ["hybrid", "attention", "sliding"])
def test_replies_that_outgrow_the_context_are_preempted_and_resumed(start, memory, monkeypatch):
    rig = start(memory, spec_type="auto", ctx_size=256)
    dictate_drafts(monkeypatch, what_follows, wrong_share=0.1)
    with rig.together():
        clients = [
            rig.submit(words(30, seed), words(length, seed + 5))
            for seed, length in enumerate((226, 120, 120))
        ]
    assert [len(client.tokens) for client in clients] == [256, 150, 150]
    assert all(client.accepted_tokens for client in clients)
    rig.assert_exact(*clients)


@pytest.mark.parametrize("memory", sweep(["hybrid", "sliding"], [*MEMORIES, "hybrid+head"]))
@pytest.mark.parametrize("replies", [1, 3])
def test_with_a_gpus_costs_padded_batches_keep_their_shape(start, memory, replies, monkeypatch):
    as_on_a_gpu(monkeypatch)
    rig = start(memory, spec_type="auto")
    dictate_proposals(monkeypatch, what_follows, wrong_share=0.15)
    with rig.together():
        clients = [rig.submit(words(20, n), words(120, n + 5)) for n in range(replies)]
    rig.assert_exact(*clients)
    assert all(client.accepted_tokens > 30 for client in clients)
    shapes = [(len(sizes), sum(sizes)) for sizes in rig.batches if len(sizes) == replies]
    assert sum(a == b for a, b in pairwise(shapes)) >= 0.8 * len(shapes)
    stats = rig.engine.stats()
    assert stats.reused_passes >= 0.8 * stats.passes


@pytest.mark.parametrize("memory", ["hybrid", "sliding"])
def test_a_reply_beside_a_long_prefill_keeps_its_drafts(start, memory, monkeypatch):
    rig = start(memory, spec_type="auto", batch_size=256)
    dictate_drafts(monkeypatch, what_follows, wrong_share=0.1)
    with rig.together():
        reply, long = rig.submit(words(20, 1), words(30, 2)), rig.submit(words(1500, 3))
    rig.assert_exact(reply, long)
    # The reply has ended while the prefill went on, and that in fewer passes than it has tokens.
    # A device reads in no blocks, so the prompt's odd part comes at its end.
    whole = rig.batches[-4:-2] if ON_DEVICE else rig.batches[-3:-1]
    assert whole == [[256], [256]] and len(rig.batches) < 36
    assert reply.accepted_tokens > 12


def test_a_batch_is_bounded_in_time(start, monkeypatch):
    rig, process = start("attention", batch_size=512), Context._process

    def at_ten_tokens_a_second(context):
        process(context)
        context.last_seconds = sum(rig.batches[-1]) / 10

    monkeypatch.setattr(Context, "_process", at_ten_tokens_a_second)
    rig.assert_exact(rig.ask(words(704, 1)))
    assert rig.batches == [[512], [64], [64], [64]]
    rig.ask(words(704, 2), is_seeded=True)
    assert rig.batches == [[512], [192]]


def test_no_draft_is_longer_than_allowed_or_passes_the_replys_limit(start, monkeypatch):
    rig = start("attention", spec_type="auto", spec_draft_n_max=3)
    evaluate_every_proposal(monkeypatch)
    text = words(100, 1)
    write(rig, text, text[:10], max_reply_tokens=11)
    assert rig.batches == [[100], [4], [4], [2]]


def test_drafts_come_from_the_scopes_own_text_alone(start, monkeypatch):
    rig = start("attention", spec_type="auto")
    evaluate_every_proposal(monkeypatch)
    # No token comes twice, so that a reply has nothing of its own to copy.
    secret, one_off = np.arange(500, 540), np.arange(600, 640)
    write(rig, words(20, 3), secret)
    write(rig, words(20, 3), one_off, save_state=False)
    assert write(rig, words(20, 4), secret, scope=b"b" * 16).drafted_tokens == 0
    assert write(rig, words(20, 5), one_off).drafted_tokens == 0
    assert write(rig, words(20, 6), secret).accepted_tokens > 30


def test_the_text_of_made_up_scopes_is_bounded(start, monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 100_000)
    rig = start("attention", spec_type="auto")
    for number in range(20):
        write(rig, words(20, 1), words(2, 2), scope=bytes([number]) * 16)
    assert 50_000 < rig.engine._scheduler._passes._planner._sources.size_bytes < 110_000


@every_memory
def test_a_memory_that_keeps_a_wrong_draft_gets_none(start, memory, monkeypatch, caplog):
    monkeypatch.setattr(Memory, "take_back", lambda self, sequence, start, wanted: wanted)
    rig = start(memory, spec_type="auto")
    assert "drafts are off" in caplog.text
    evaluate_every_proposal(monkeypatch)
    text = words(50, 1)
    assert rig.ask(text, text[:20]).drafted_tokens == 0


def test_an_architecture_that_aborts_on_a_range_is_never_tried(start, monkeypatch, caplog):
    monkeypatch.setattr(options, "_WITHOUT_SEGMENTS", {"qwen35"})
    monkeypatch.setattr("llama_cpp.llama_memory_seq_cp", None)
    memory = start(spec_type="auto").engine.memory
    assert (memory.draft_tokens, memory.context.options.sequences) == (0, 5)
    assert "drafts are off" in caplog.text
