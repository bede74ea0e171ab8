"""One job at a time: what is read, and that the logits are those of a cold read."""

import logging

import numpy as np
import pytest

from strata.engine.state.memory import Memory
from strata.tokens import Step
from tests.engine.rig import MEMORIES, ROUNDING, join, words
from tests.store.fakes import load
from tests.support.sweeps import sweep

SYSTEM = words(150, 1)
MODES = [(memory, "auto") for memory in MEMORIES] + [
    (memory, "whole") for memory in ("hybrid", "attention", "sliding")
]
MAIN_MODES = [("hybrid", "auto"), ("attention", "auto"), ("sliding", "auto"), ("hybrid", "whole")]
every_mode = pytest.mark.parametrize(("memory", "snapshots"), MODES)
main_modes = pytest.mark.parametrize(("memory", "snapshots"), sweep(MAIN_MODES, MODES))


def chat(seed, tokens=40):
    return join(SYSTEM, words(tokens, seed))


@every_mode
def test_conversations_that_take_turns_read_only_what_is_new(start, memory, snapshots):
    rig = start(memory, snapshots=snapshots, parallel=2)
    clients = [rig.ask(chat(seed), words(3, 9), system_end=150) for seed in (2, 3, 4)]
    assert [client.read for client in clients] == [190, 40, 40]
    for _ in range(2):
        prompts = [join(client.tokens, words(20, 5)) for client in clients]
        clients = [rig.ask(prompt, words(3, 9), system_end=150) for prompt in prompts]
        assert [client.read for client in clients] == [20, 20, 20]
    rig.assert_exact(*clients)


@main_modes
def test_an_edit_resumes_at_the_last_user_message(start, memory, snapshots):
    rig = start(memory, snapshots=snapshots)
    history = chat(2)
    # The message is longer than the sliding window, which must come back as it was.
    rig.ask(join(history, words(200, 3)), words(3, 9), last_user_start=190)
    edited = rig.ask(join(history, words(10, 4)), last_user_start=190)
    assert edited.read == 10
    rig.assert_exact(edited)


@main_modes
def test_a_retry_reads_nothing_or_one_token(start, memory, snapshots):
    rig = start(memory, snapshots=snapshots)
    first = rig.ask(chat(2), words(5, 8))
    retry = rig.ask(chat(2), words(5, 9))
    assert retry.read == ((memory, snapshots) == ("attention", "auto"))
    assert np.abs(retry.first - first.first).max() < ROUNDING
    rig.assert_exact(retry)
    assert rig.ask(join(first.tokens, words(7, 3))).read == 7


def test_wrong_state_would_be_noticed(start, monkeypatch):
    rig = start()
    first = rig.ask(chat(2))
    rig.ask(words(190, 3))
    stale = rig.engine.memory.checkpoint(rig.engine._live._idle()[-1].id, 190)
    restore = Memory.restore
    monkeypatch.setattr(Memory, "restore", lambda *args: restore(*args[:3], stale))
    assert rig.error_of(rig.ask(join(first.tokens, words(5, 4)))) > 3 * ROUNDING


@pytest.mark.parametrize("memory", ["hybrid", "attention", "sliding"])
def test_a_round_of_a_live_conversation_copies_only_what_is_new(start, memory, monkeypatch):
    rig = start(memory)
    client = rig.ask(words(200, 1))
    monkeypatch.setattr(Memory, "restore", None)
    growth = []
    for result_tokens in (30, 1200, 30):
        before = rig.engine.stats().store.ram_bytes
        client = rig.ask(join(client.tokens, words(result_tokens, 2)), words(4, 3))
        growth.append(rig.engine.stats().store.ram_bytes - before)
    assert 0 < growth[0] == growth[2]


def test_a_rollback_in_a_live_sequence_loads_no_segments(start, monkeypatch):
    rig = start()
    rig.ask(chat(2), words(5, 8))
    loaded, restore = [], Memory.restore
    monkeypatch.setattr(Memory, "restore", lambda *args: (loaded.append(args[2]), restore(*args)))
    rig.assert_exact(rig.ask(chat(2), words(5, 9)))
    assert loaded == [[]]


def test_a_segment_has_no_window_and_no_recurrent_state_in_it(start):
    for memory in ("hybrid", "sliding"):
        rig = start(memory)
        rig.ask(words(300, 1))
        [sequence] = [s for s in rig.engine._live._idle() if len(s.tokens)]
        segment = rig.engine.memory.cut(sequence.id, 200, 300)
        # One layer in four has full attention, at 512 bytes a token.
        assert 100 * 512 < len(segment) < 100 * 512 * 1.1


@pytest.mark.parametrize("memory", ["hybrid", "sliding", "recurrent"])
def test_periodic_checkpoints_and_then_the_branch(start, memory):
    rig = start(memory, checkpoint_every=128)
    text = words(400, 1)
    rig.ask(text)
    second, third = (rig.ask(join(text[:300], words(30, seed))) for seed in (2, 3))
    assert (second.reuse.cached_tokens, second.reuse.held_tokens) == (256, 300)
    assert third.read == 30
    rig.assert_exact(second, third)


def test_a_tool_round_and_a_new_user_turn_are_one_batch_each(start):
    rig = start(checkpoint_every=128)
    client = rig.ask(words(110, 1))
    client = rig.ask(join(client.tokens, words(64, 2)))
    assert rig.batches == [[64]]
    history = join(client.tokens, words(2, 3))
    rig.ask(join(history, words(50, 4)), last_user_start=len(history))
    assert rig.batches == [[52]]
    assert rig.ask(join(history, words(50, 5)), last_user_start=len(history)).read == 52


def test_marks_outlast_many_rounds_with_room_for_few_checkpoints(start):
    rig = start(prompt_cache=8)
    marks = {"system_end": 150, "last_user_start": 190}
    client = rig.ask(join(chat(2), words(20, 3)), **marks)
    for _ in range(20):
        client = rig.ask(join(client.tokens, words(10, 4)), words(1, 5), **marks)
    assert rig.engine.stats().store.checkpoints <= 8
    assert rig.ask(join(chat(2), words(20, 6)), **marks).read == 20
    assert rig.ask(chat(7), system_end=150).read == 40


THINKING, CLOSING = words(40, 7), words(6, 8)


@pytest.mark.parametrize(
    ("steps", "live_end"),
    [
        ([*THINKING, Step(CLOSING.tolist(), checkpoint_after=0)], 40),
        ([*THINKING, Step(CLOSING.tolist(), checkpoint_after=2)], 42),
        ([*THINKING, Step(CLOSING.tolist(), checkpoint_after=6)], 46),
    ],
)
def test_an_edited_reply_resumes_at_the_live_end(start, caplog, steps, live_end):
    caplog.set_level(logging.INFO, "strata")
    rig = start(live_ckpt_min=32)
    first = rig.ask(chat(2), [*steps, *words(5, 9)])
    assert caplog.messages == [f"checkpoint at the live end: {190 + live_end} tokens"]
    edited = rig.ask(join(first.tokens[: 190 + 46], words(9, 3)))
    assert edited.reuse.cached_tokens == 190 + live_end
    rig.assert_exact(edited)


@pytest.mark.parametrize(
    ("settings", "fields", "resumes_at"),
    [
        ({"live_ckpt_min": 0}, {}, 190),
        ({"live_ckpt_min": 41}, {}, 190),
        ({"live_ckpt_min": 32}, {"save_state": False}, 0),
        ({"live_ckpt_min": 32, "ckpt_reread": True}, {}, 0),
    ],
)
def test_where_the_live_end_is_skipped(start, caplog, settings, fields, resumes_at):
    caplog.set_level(logging.INFO, "strata")
    rig = start(**settings)
    rig.ask(chat(2), [*THINKING, Step(CLOSING.tolist(), checkpoint_after=0)], **fields)
    assert caplog.messages == []
    assert rig.ask(join(chat(2), THINKING, words(9, 3))).reuse.cached_tokens == resumes_at


def test_a_live_end_that_was_just_restored_is_not_taken_again(start, caplog):
    rig = start(live_ckpt_min=1)
    rig.ask(chat(2))
    caplog.set_level(logging.INFO, "strata")
    assert rig.ask(chat(2), [Step(CLOSING.tolist(), checkpoint_after=0)]).read == 0
    assert caplog.messages == []


@pytest.mark.parametrize("memory", ["hybrid", "attention"])
@pytest.mark.parametrize("settings", [{"prompt_cache": 0}, {"ckpt_reread": True}])
def test_with_reuse_off_every_prompt_is_read_from_zero(start, memory, settings):
    rig = start(memory, **settings)
    first = rig.ask(chat(2), words(3, 9))
    assert rig.ask(join(first.tokens, words(5, 3))).reuse.cached_tokens == 0
    assert rig.engine.stats().store.ram_bytes == 0


@pytest.mark.parametrize("memory", ["hybrid", "attention"])
def test_a_one_off_uses_state_and_leaves_none(start, memory):
    rig = start(memory)
    first = rig.ask(chat(2))
    before = rig.engine.stats().store
    for _ in range(2):
        assert rig.ask(join(first.tokens, words(30, 3)), save_state=False).read == 30
    assert rig.engine.stats().store == before


@pytest.mark.parametrize("memory", ["hybrid", "attention"])
def test_scopes_share_nothing(start, memory):
    rig = start(memory)
    with rig.together():
        clients = [rig.submit(chat(2), scope=name * 16) for name in (b"a", b"b")]
    clients.append(rig.ask(join(chat(2), words(5, 3)), scope=b"c" * 16))
    assert [(c.reuse.cached_tokens, c.reuse.held_tokens) for c in clients] == [(0, 0)] * 3


@pytest.mark.parametrize("memory", ["hybrid", "attention", "sliding"])
def test_with_no_ram_for_state_a_side_request_leaves_the_conversation_live(start, memory):
    rig = start(memory, cache_ram_mib=0)
    first = rig.ask(chat(2), words(3, 9))
    rig.ask(join(SYSTEM[:20], words(30, 3)))
    second = rig.ask(join(first.tokens, words(10, 4)))
    assert second.read == 10
    rig.assert_exact(second)


@pytest.mark.parametrize("memory", ["hybrid", "attention", "sliding", "recurrent"])
def test_state_outlasts_a_restart_with_the_same_settings_only(start, memory, tmp_path):
    disk = {"cache_dir": tmp_path, "cache_disk_mib": 64}
    rig = start(memory, **disk)
    prompt = join(rig.ask(chat(2), words(3, 9)).tokens, words(10, 3))
    rig.engine.close()

    rig = start(memory, ctx_size=2048, parallel=1, **disk)
    warm = rig.ask(prompt)
    assert warm.read == 10
    rig.assert_exact(warm)
    rig.engine.close()
    assert start(memory, flash_attn="on", **disk).ask(prompt).reuse.cached_tokens == 0


@pytest.mark.parametrize("memory", ["hybrid", "attention", "recurrent"])
def test_state_that_llama_cpp_refuses_costs_only_a_read(start, memory):
    rig = start(memory)
    first = rig.ask(chat(2))
    rig.ask(words(20, 3))
    restore = load(rig.engine._store, first.tokens[:190], scope=first.job.scope)
    (restore.segments[-1].blob if restore.segments else restore.checkpoint)[:16] = 255
    again = rig.ask(join(first.tokens, words(10, 4)))
    assert again.reuse.cached_tokens < 190
    rig.assert_exact(again)


def test_a_prompt_may_fill_the_context_from_the_middle_of_a_segment(start):
    rig = start("attention", ctx_size=512)
    text = words(511, 1)
    rig.ask(text)
    rig.ask(join(text[:400], words(5, 2)))
    again = rig.ask(text, words(1, 3))
    assert again.read == 1
    rig.assert_exact(again)
