"""The disk tier: when state is written, how much, and what a restart finds."""

import random
import shutil
import stat
import threading

import pytest

from strata.settings import MIB
from strata.store import CheckpointKind, Layout
from strata.store.state import file as state_file
from strata.store.state.store import STRETCH_TOKENS
from tests.store.fakes import CELL_BYTES, CHECKPOINT_BYTES, SCOPE, Chat, files_in, join, text

pytestmark = pytest.mark.parametrize("layout", Layout)


def converse(engine, seed, rounds):
    chat = Chat(seed)
    chat.user_turn(engine)
    for _ in range(rounds):
        chat.tool_round(engine)
    return chat


def rest(engine):
    engine.store.idle()
    engine.store.wait_written()


def bytes_in(folder):
    return sum(path.stat().st_size for path in files_in(folder))


def test_a_short_busy_loop_writes_nothing_and_a_rest_writes_it_once(start, tmp_path, layout):
    engine = start(layout)
    chat = converse(engine, 1, 30)
    assert files_in(tmp_path) == []

    rest(engine)
    rest(engine)
    stats = engine.store.stats()
    assert stats.written_bytes == stats.disk_bytes == bytes_in(tmp_path)
    # The system text's end, the prompt's end and the tip.
    checkpoints = 0 if layout is Layout.SEGMENTS else 3
    segment_bytes = 0 if layout is Layout.WHOLE else len(chat.tokens) * CELL_BYTES
    assert stats.written_bytes <= 1.15 * (segment_bytes + checkpoints * CHECKPOINT_BYTES)


def test_a_loop_that_never_rests_loses_one_stretch_to_a_kill(start, tmp_path, layout):
    engine, killed = start(layout), tmp_path / "killed"
    chat = converse(engine, 1, 0)
    for _ in range(140):
        chat.tool_round(engine)
        engine.store.wait_written()
    shutil.copytree(tmp_path / "cache", killed)
    assert 0 < chat.tool_round(start(layout, cache_dir=killed)) < STRETCH_TOKENS

    # One checkpoint a stretch, of the 282 that were taken.
    checkpoints = 0 if layout is Layout.SEGMENTS else len(chat.tokens) // STRETCH_TOKENS
    segment_bytes = 0 if layout is Layout.WHOLE else len(chat.tokens) * CELL_BYTES
    written_bytes = engine.store.stats().written_bytes
    # A snapshot's file lists all of its tokens.
    checkpoint_bytes = CHECKPOINT_BYTES + chat.tokens.nbytes * (layout is Layout.WHOLE)
    assert written_bytes <= 1.15 * (segment_bytes + checkpoints * checkpoint_bytes)


def test_a_restart_resumes_rounds_user_turns_and_new_chats(start, layout):
    engine = start(layout)
    looping, answered = converse(engine, 1, 10), converse(engine, 2, 10)
    # The read-ahead of a history without its reasoning.
    answered.tokens = join(answered.tokens[:220], text(3, 300))
    engine.save(answered.tokens, CheckpointKind.USER_START)
    engine.store.close()

    engine = start(layout)
    assert engine.store.stats().ram_bytes == 0
    assert engine.store.match(SCOPE, looping.prompt).has_logits == (layout is not Layout.SEGMENTS)
    assert looping.tool_round(engine) == 0
    assert answered.user_turn(engine) == 0
    assert Chat(3).user_turn(engine) == 0
    engine.store.close()
    assert looping.tool_round(start(layout)) == 0


def test_superseded_checkpoints_lose_their_files(start, tmp_path, layout):
    engine = start(layout)
    chat = converse(engine, 1, 0)
    for _ in range(10):
        chat.tool_round(engine)
        rest(engine)
    checkpoints = 0 if layout is Layout.SEGMENTS else 3
    assert len(files_in(tmp_path)) == engine.store.stats().segments + checkpoints


def test_sixteen_agents_keep_hitting_with_little_ram(start, tmp_path, layout):
    engine, order = start(layout, cache_ram_mib=1), random.Random(1)
    chats = [converse(engine, n + 1, 0) for n in range(16)]
    for _ in range(10):
        for chat in order.sample(chats, len(chats)):
            assert chat.tool_round(engine) == 0
    engine.store.wait_written()
    assert engine.store.stats().disk_bytes == bytes_in(tmp_path) > 2 * MIB


def test_a_conversation_larger_than_ram_stays_restorable(start, layout):
    engine, chat = start(layout, cache_ram_mib=1), Chat(1, text(0, 5000))
    chat.user_turn(engine)
    assert [chat.tool_round(engine) for _ in range(30)] == [0] * 30


def test_state_is_restorable_while_its_write_is_pending(start, monkeypatch, tmp_path, layout):
    began, may_finish, write = threading.Event(), threading.Event(), state_file.write

    def slow_write(*arguments):
        began.set()
        may_finish.wait(60)
        write(*arguments)

    monkeypatch.setattr(state_file, "write", slow_write)
    engine = start(layout)
    chat = converse(engine, 1, 5)
    engine.store.idle()
    assert began.wait(60)
    engine.store.busy()
    assert chat.tool_round(engine) == 0
    may_finish.set()
    engine.store.wait_written()
    assert len(files_in(tmp_path)) == 1


def test_forgetting_waits_for_a_write_in_progress(start, monkeypatch, tmp_path, layout):
    began, forgets, write = threading.Event(), threading.Event(), state_file.write

    def slow_write(*arguments):
        began.set()
        forgets.wait(60)
        write(*arguments)

    monkeypatch.setattr(state_file, "write", slow_write)
    engine = start(layout)
    chat = converse(engine, 1, 5)
    engine.store.idle()
    assert began.wait(60)
    # The writer goes on only when `forget` has begun.
    plan = engine.store._writer.plan
    monkeypatch.setattr(
        engine.store._writer, "plan", lambda *a, **k: (forgets.set(), plan(*a, **k))
    )
    engine.store.forget(SCOPE, chat.tokens[:1], shorten=None)
    assert list(tmp_path.glob("cache/state/*/*")) == []
    assert engine.store.stats().disk_bytes == 0


def test_the_budget_holds_and_keeps_the_newest(start, tmp_path, layout):
    engine = start(layout, cache_disk_mib=1)
    for seed in range(1, 12):
        chat = converse(engine, seed, 5)
        rest(engine)
        assert bytes_in(tmp_path) <= MIB
    engine.store.close()
    assert chat.tool_round(start(layout, cache_disk_mib=1)) == 0


def test_another_models_files_are_unused_and_go_if_they_are_older(start, tmp_path, layout):
    engine = start(layout, b"old model")
    old = [converse(engine, seed, 5) for seed in range(1, 12)]
    engine.store.close()
    assert bytes_in(tmp_path) > MIB

    engine = start(layout, b"new model", cache_disk_mib=1)
    assert engine.restore(old[-1].tokens) == 0
    assert MIB / 2 < engine.store.stats().disk_bytes == bytes_in(tmp_path) <= MIB
    chat = converse(engine, 20, 10)
    engine.store.close()
    assert bytes_in(tmp_path) <= MIB
    assert chat.tool_round(start(layout, b"new model", cache_disk_mib=1)) == 0


def test_no_disk_budget_writes_nothing(start, tmp_path, layout):
    engine = start(layout, cache_disk_mib=0, cache_ram_mib=1)
    converse(engine, 1, 50)
    engine.store.close()
    assert list(tmp_path.iterdir()) == []


def test_files_are_private(start, tmp_path, layout):
    engine = start(layout)
    converse(engine, 1, 1)
    engine.store.close()
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_a_second_store_on_the_folder_stays_in_ram(start, tmp_path, caplog, layout):
    start(layout)
    second = start(layout)
    assert converse(second, 1, 1).tool_round(second) == 0
    second.store.close()
    assert files_in(tmp_path) == []
    assert "another process is using it" in caplog.text


def test_the_folder_may_be_deleted_under_a_server(start, tmp_path, layout):
    engine = start(layout, cache_ram_mib=0)
    chat = converse(engine, 1, 3)
    shutil.rmtree(tmp_path / "cache")
    assert chat.tool_round(engine) > 0
    assert chat.tool_round(engine) == 0


def test_restored_state_returns_to_ram(start, tmp_path, layout):
    engine = start(layout)
    chat = converse(engine, 1, 3)
    engine.store.close()
    engine = start(layout)
    assert engine.restore(chat.tokens) == len(chat.tokens)
    shutil.rmtree(tmp_path / "cache")
    assert engine.restore(chat.tokens) == len(chat.tokens)


def test_a_newcomer_with_a_history_does_not_displace_its_neighbours(start, layout):
    engine = start(layout)
    neighbour, newcomer = converse(engine, 1, 3), Chat(2)
    # Its first user message opens as the neighbour's does.
    newcomer.tokens = join(neighbour.tokens[:203], text(3, 300))
    newcomer.user_turn(engine)
    engine.store.close()
    assert neighbour.tool_round(start(layout)) == 0


def test_an_old_builds_folder_goes_with_its_last_file(start, tmp_path, layout):
    engine = start(layout, b"old build")
    converse(engine, 1, 3)
    engine.store.close()
    old = set(tmp_path.glob("cache/state/*-*"))
    assert {path.suffix for path in old} == {"", ".model"}

    engine = start(layout, b"new build", cache_disk_mib=1)
    for seed in range(2, 14):
        converse(engine, seed, 5)
    engine.store.close()
    assert not any(path.exists() for path in old)
