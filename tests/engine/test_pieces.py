"""State is saved and restored in bounded pieces, between other jobs' passes."""

import os
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest

from strata.engine import scheduler
from strata.engine.state.memory import Memory
from strata.store.state import ram_limit
from tests.engine.rig import PATIENCE_SECONDS, SOME_MEMORIES, Client, join, words

PIECE_BYTES = 64 * 1024


@pytest.fixture
def events(monkeypatch):
    """With small pieces: each pass, segment saved and piece loaded, in order."""
    monkeypatch.setattr(ram_limit, "_MOST_PIECE_BYTES", PIECE_BYTES)
    monkeypatch.setattr(scheduler, "_MOST_LOAD_SECONDS", 0)
    events = []
    for name in ("evaluate", "cut", "restore"):

        def noted(*arguments, name=name, method=getattr(Memory, name)):  # noqa: B008
            events.append(name)
            return method(*arguments)

        monkeypatch.setattr(Memory, name, noted)
    return events


def longest_run(events, name):
    return max(len(list(run)) for each, run in groupby(events) if each == name)


@pytest.mark.parametrize("memory", SOME_MEMORIES)
def test_a_long_prompt_is_saved_and_restored_between_passes(start, memory, events, monkeypatch):
    monkeypatch.setattr(scheduler, "_LAST_STRETCH_TOKENS", 0)
    rig = start(memory, batch_size=128)
    events.clear()
    long = rig.ask(words(1024, 1))
    assert events.count("cut") >= 8 and longest_run(events, "cut") <= 2

    rig.ask(words(20, 2))
    events.clear()
    with rig.together():
        reply = rig.submit(words(20, 3), words(30, 9))
        restored = rig.submit(join(long.tokens, words(5, 4)))
    assert events.count("restore") >= 8 and longest_run(events, "restore") <= 4
    assert (restored.read, rig.decoded) == (5, 55)
    rig.assert_exact(reply, restored)


def test_a_rounds_first_token_comes_before_its_copies(start, events):
    class Noting(Client):
        def advance(self, logits):
            events.append("token")
            return super().advance(logits)

    rig = start("attention", batch_size=128)
    first = rig.ask(words(20, 1))
    events.clear()
    rig.ask(join(first.tokens, words(300, 2)), driver=Noting)
    assert [name for name, _ in groupby(events)] == ["evaluate", "token", "cut"]


@pytest.mark.parametrize("memory", SOME_MEMORIES)
def test_jobs_that_arrive_together_restore_a_shared_prefix_once(start, memory, events):
    rig, system = start(memory), words(700, 1)
    rig.ask(system)
    rig.ask(words(20, 2))
    spans = []
    with rig.together():
        clients = [rig.submit(join(system, words(5, seed)), words(20, 9)) for seed in (3, 4, 5)]
        rig.before_batch = lambda: spans.append(rig.engine._live._map.span)
    assert [client.read for client in clients] == [5, 5, 5] and max(spans) <= 700 + 3 * 25
    rig.assert_exact(*clients)


@pytest.mark.parametrize("memory", SOME_MEMORIES)
def test_a_job_that_is_cancelled_in_its_restore_loses_no_state(start, memory, events):
    rig = start(memory)
    prompt = join(rig.ask(words(700, 1)).tokens, words(5, 4))
    rig.ask(words(20, 2))
    with rig.together():
        rig.submit(words(20, 3), words(3, 9))
        cancelled = rig.submit(prompt)
        rig.at_batch(1, lambda: rig.engine.cancel(cancelled.job))
    again = rig.ask(prompt)
    assert (cancelled.reuse, again.read) == (None, 5)
    rig.assert_exact(again)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
@pytest.mark.parametrize("snapshots", ["layers", "whole"])
def test_a_restore_from_disk_needs_no_room_for_a_second_copy(tmp_path, snapshots):
    result = subprocess.run(
        [sys.executable, "-m", "tests.engine.capped_restore", tmp_path, snapshots],
        cwd=Path(__file__).parents[2],
        # Or the allocator would serve the restore from memory that it kept.
        env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"},
        capture_output=True,
        text=True,
        timeout=PATIENCE_SECONDS,
    )
    assert (result.returncode, result.stderr) == (0, "")
    state_bytes, room_bytes, read = map(int, result.stdout.split())
    assert state_bytes > 1.9 * room_bytes and read == 5
