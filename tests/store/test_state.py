"""State in RAM: matching, sharing, budgets and the order of eviction."""

import platform
from itertools import pairwise

import numpy as np
import psutil
import pytest

from strata.settings import MIB
from strata.store import Budgets, CheckpointKind, Layout, Match, StateStore
from tests.store.fakes import (
    CELL_BYTES,
    CHECKPOINT_BYTES,
    SCOPE,
    Chat,
    checkpoint_of,
    join,
    load,
    logits_of,
    segment_of,
    settings_in,
    text,
)

WITH_CHECKPOINTS = [Layout.SEGMENTS_AND_CHECKPOINTS, Layout.WHOLE]


@pytest.fixture
def start(start):
    return lambda *args, **settings: start(*args, cache_disk_mib=0, **settings)


def test_a_fork_uses_part_of_a_segment_without_a_copy(start):
    store = start(Layout.SEGMENTS).store
    first = text(1, 100)
    second = join(first[:40], text(2, 30))
    blob = segment_of(first, 0)
    store.add_segment(SCOPE, first, 0, blob)
    store.add_segment(SCOPE, second, 40, segment_of(second, 40))

    segments = load(store, second[:60], start=10).segments
    assert [(segment.start, segment.end) for segment in segments] == [(10, 40), (40, 60)]
    assert segments[0].blob is blob
    assert store.stats().ram_bytes == 130 * CELL_BYTES
    assert store.match(b"another scope", first) == Match(0, 0, False)


def test_state_without_support_is_ignored(start):
    store = start().store
    tokens = text(1, 100)
    store.add_segment(SCOPE, tokens, 50, segment_of(tokens, 50))
    store.add_checkpoint(SCOPE, tokens, checkpoint_of(tokens), CheckpointKind.PROMPT_END)
    assert store.stats().ram_bytes == 0
    assert store.restore(SCOPE, tokens) is None


@pytest.mark.parametrize("layout", WITH_CHECKPOINTS)
def test_a_position_needs_its_checkpoint(start, layout):
    engine = start(layout)
    tokens = text(1, 100)
    engine.save(tokens[:30], CheckpointKind.SYSTEM_END)
    engine.save(tokens, CheckpointKind.PROMPT_END)
    assert engine.store.match(SCOPE, tokens) == Match(100, 100, True)
    assert engine.store.match(SCOPE, tokens[:99]) == Match(99, 30, False)
    assert not engine.store.mark(SCOPE, tokens[:99], CheckpointKind.BRANCH)


@pytest.mark.parametrize("layout", WITH_CHECKPOINTS)
def test_a_checkpoint_gains_logits_and_keeps_its_own_copy(start, layout):
    engine = start(layout)
    tokens = text(1, 50)
    engine.save(tokens, CheckpointKind.REPLY_END)
    row = logits_of(tokens)
    engine.store.add_checkpoint(
        SCOPE, tokens, checkpoint_of(tokens), CheckpointKind.PROMPT_END, row
    )
    row[:] = 0
    assert np.array_equal(engine.load(tokens, 50).logits, logits_of(tokens))
    assert engine.store.stats().checkpoints == 1


@pytest.mark.parametrize("layout", Layout)
def test_discarded_state_is_not_offered_again(start, layout):
    engine = start(layout)
    tokens = text(1, 50)
    engine.save(tokens, CheckpointKind.REPLY_END)
    engine.store.discard(SCOPE, tokens, 50, is_segment=layout is not Layout.WHOLE)
    assert engine.store.match(SCOPE, tokens) == Match(0, 0, False)
    assert engine.store.stats().ram_bytes == 0


@pytest.mark.parametrize("layout", Layout)
def test_a_cap_of_zero_keeps_nothing(start, layout):
    engine = start(layout, prompt_cache=0)
    Chat(1).user_turn(engine)
    assert engine.store.stats().ram_bytes == 0


@pytest.mark.parametrize("layout", WITH_CHECKPOINTS)
@pytest.mark.parametrize("rounds", ["tool rounds", "user turns", "rewritten user turns"])
def test_eight_checkpoints_keep_the_landmarks_of_forty_rounds(start, layout, rounds):
    engine, chat = start(layout, prompt_cache=8), Chat(1)
    chat.user_turn(engine)
    for _ in range(40):
        if rounds == "tool rounds":
            assert chat.tool_round(engine) == 0
        else:
            chat.user_turn(engine, drop_reasoning=rounds == "rewritten user turns")
    assert engine.store.stats().checkpoints == 8
    for landmark in (chat.system, chat.tokens[: chat.user_start], chat.prompt, chat.tokens):
        assert engine.has_checkpoint(landmark)


def test_replies_that_the_client_edits_do_not_crowd_out_the_landmarks(start):
    engine, chat = start(prompt_cache=8), Chat(1)
    chat.user_turn(engine)
    chat.user_turn(engine)
    for _ in range(40):
        chat.tokens = chat.tokens[:-10]
        chat.tool_round(engine)
    for landmark in (chat.system, chat.tokens[: chat.user_start], chat.prompt, chat.tokens):
        assert engine.has_checkpoint(landmark)


def test_a_live_end_lasts_until_the_next_round(start):
    engine, chat = start(prompt_cache=5), Chat(1)
    chat.user_turn(engine)
    chat.user_turn(engine)
    tokens = chat.tokens
    for number in range(20):
        prompt = join(tokens, text((2, number), 20))
        thought = join(prompt, text((3, number), 300))
        tokens = join(thought, text((4, number), 20))
        engine.save(prompt, CheckpointKind.PROMPT_END)
        engine.save(thought, CheckpointKind.THINKING_END)
        engine.save(tokens, CheckpointKind.REPLY_END)
        assert engine.has_checkpoint(thought)


def test_gaps_grow_with_distance_from_the_tip(start):
    engine, chat = start(prompt_cache=12), Chat(1)
    chat.user_turn(engine)
    for _ in range(200):
        chat.tool_round(engine)
    tip = len(chat.tokens)
    kept = sorted({engine.store.match(SCOPE, chat.tokens[:n]).position for n in range(tip + 1)})
    # So an edit re-reads at most a few times what follows it.
    for before, after in pairwise(kept):
        assert after - before <= 3 * (tip - after) + 50


@pytest.mark.parametrize("agents", [6, 16])
@pytest.mark.parametrize("share_system", [True, False])
def test_interleaved_conversations_keep_their_tips(start, agents, share_system):
    engine = start(prompt_cache=agents + 2)
    chats = [Chat(n + 1, text(0 if share_system else 100 + n, 200)) for n in range(agents)]
    for chat in chats:
        chat.user_turn(engine)
    for number in range(20):
        for chat in chats:
            assert (chat.user_turn if number % 7 == 6 else chat.tool_round)(engine) == 0


def test_one_off_chats_do_not_push_out_the_system_text_that_they_share(start):
    engine = start(prompt_cache=4)
    rereads = [Chat(n + 1).user_turn(engine) for n in range(30)]
    assert rereads == [200] + [0] * 29


def test_a_stale_conversation_goes_in_the_end(start):
    engine, stale, active = start(prompt_cache=8), Chat(1, text(5, 50)), Chat(2)
    stale.user_turn(engine)
    active.user_turn(engine)
    for _ in range(60):
        active.tool_round(engine)
    assert engine.has_checkpoint(stale.tokens)
    for _ in range(150):
        active.tool_round(engine)
    assert not engine.has_checkpoint(stale.tokens)


def test_segments_without_a_checkpoint_go_first(start):
    engine = start(cache_ram_mib=1)
    old, bare, new = text(1, 600), text(2, 600), text(3, 600)
    engine.save(old, CheckpointKind.REPLY_END)
    engine.store.add_segment(SCOPE, bare, 0, segment_of(bare, 0))
    engine.save(new, CheckpointKind.REPLY_END)
    assert engine.store.match(SCOPE, bare).held_tokens == 0
    assert engine.restore(old) == engine.restore(new) == 600


@pytest.mark.parametrize("layout", Layout)
def test_pinned_state_goes_last(start, layout):
    engine, pinned = start(layout, cache_ram_mib=1), text(1, 300)
    with engine.store.pin(SCOPE, pinned):
        engine.save(pinned, CheckpointKind.PROMPT_END)
        for n in range(30):
            engine.save(text(10 + n, 300), CheckpointKind.REPLY_END)
        assert engine.has_checkpoint(pinned)
    for n in range(30):
        engine.save(text(50 + n, 300), CheckpointKind.REPLY_END)
    assert not engine.has_checkpoint(pinned)


def test_a_blob_above_the_budget_evicts_nothing_else(start):
    engine, small = start(cache_ram_mib=1), text(1, 100)
    engine.save(small, CheckpointKind.REPLY_END)
    engine.save(text(2, 3000), CheckpointKind.REPLY_END)
    assert engine.restore(small) == 100


def test_a_round_adds_its_segments_and_checkpoints_and_no_more(start):
    engine, chat = start(), Chat(1)
    chat.user_turn(engine)
    for _ in range(5):
        before = engine.store.stats().ram_bytes
        chat.tool_round(engine)
        added = 50 * CELL_BYTES + 2 * CHECKPOINT_BYTES + logits_of(chat.prompt).nbytes
        assert engine.store.stats().ram_bytes - before == added


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's heaps")
def test_ram_that_is_given_up_for_another_model_goes_back_to_the_system(tmp_path, opened):
    budgets, settings = Budgets(tmp_path, 0, None), settings_in(tmp_path, cache_disk_mib=0)
    opened.append(store := StateStore(Layout.WHOLE, b"model", settings, budgets, 128 * MIB))
    for n in range(1000):
        tokens = text(n, 10)
        store.add_checkpoint(SCOPE, tokens, checkpoint_of(tokens), CheckpointKind.REPLY_END)
    before_bytes = psutil.Process().memory_info().rss
    budgets.join("other", 2 * MIB)
    store.give_way()
    assert before_bytes - psutil.Process().memory_info().rss > 500 * CHECKPOINT_BYTES
