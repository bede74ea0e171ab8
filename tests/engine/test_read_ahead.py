"""Reading while idle, and giving way."""

import time

import pytest

from strata.engine import scheduler
from strata.engine.admission import MAX_READ_AHEADS
from tests.engine.rig import PATIENCE_SECONDS, SOME_MEMORIES, join, words

HISTORY = words(500, 1)
NEXT_TURN = join(HISTORY, words(20, 2))
memories = pytest.mark.parametrize("memory", SOME_MEMORIES)


@memories
def test_the_next_turn_reads_only_its_own_tokens(start, memory):
    rig = start(memory)
    ahead = rig.ask(HISTORY, read_ahead=True)
    assert (ahead.advances, ahead.positions[-1]) == (0, 500)
    assert rig.ask(HISTORY, read_ahead=True).read == 0
    rig.ask(words(20, 3))
    turn = rig.ask(NEXT_TURN, last_user_start=500)
    assert rig.batches == [[20]]
    rig.assert_exact(turn)


def test_it_samples_nothing_where_a_prompt_was_stored_with_its_logits(start):
    rig = start()
    rig.ask(HISTORY[:50], words(3, 9))
    ahead = rig.ask(HISTORY[:50], read_ahead=True)
    assert (ahead.read, ahead.advances) == (0, 0)


@memories
@pytest.mark.parametrize("prompt", [NEXT_TURN, join(HISTORY[:300], words(20, 2))])
def test_its_conversation_takes_over_within_a_batch(start, memory, prompt):
    rig, turns = start(memory, ubatch_size=512), []
    with rig.together():
        ahead = rig.submit(HISTORY, read_ahead=True)
        rig.at_batch(2, lambda: turns.append(rig.submit(prompt)))
    assert (ahead.error, ahead.positions) == (None, [128, 256])
    assert (turns[0].reuse.cached_tokens, rig.decoded) == (256, len(prompt))
    rig.assert_exact(*turns)


@memories
def test_it_resumes_after_another_conversation(start, memory):
    rig = start(memory, ubatch_size=512)
    with rig.together():
        rig.submit(HISTORY, read_ahead=True)
        rig.at_batch(2, lambda: rig.submit(words(20, 3), words(2, 9)))
    assert rig.batches == [[128], [128], [20], [1], [1], [128], [116]]
    turn = rig.ask(NEXT_TURN)
    assert turn.read == 20
    rig.assert_exact(turn)


def test_it_leaves_the_model_free_for_a_tool_round(start, monkeypatch):
    monkeypatch.setattr(scheduler, "TOOL_SECONDS", PATIENCE_SECONDS)
    rig = start()
    with rig.together():
        calling = rig.submit(words(20, 3))
        calling.made_calls = True
    rig.submit(HISTORY, read_ahead=True)
    time.sleep(0.2)
    rig.submit(words(30, 4))
    rig.wait()
    assert rig.batches == [[20], [30], [128], [128], [128], [116]]


def test_it_waits_for_jobs_and_is_dropped_if_one_covers_it(start):
    rig = start()
    with rig.together():
        covered = rig.submit(HISTORY, read_ahead=True)
        rig.submit(words(30, 3), read_ahead=True)
        rig.submit(NEXT_TURN, words(1, 9))
        late = rig.submit(HISTORY[:400], read_ahead=True)
    assert (covered.reuse, late.reuse) == (None, None)
    assert rig.batches == [[512], [8], [1], [30]]


def test_only_the_newest_are_kept(start):
    rig = start()
    with rig.together():
        aheads = [rig.submit(words(2, s), read_ahead=True) for s in range(MAX_READ_AHEADS + 2)]
    assert [ahead.reuse is None for ahead in aheads] == [True] * 2 + [False] * MAX_READ_AHEADS


def test_nothing_is_read_that_cannot_be_kept(start):
    rig = start(prompt_cache=0)
    rig.submit(HISTORY, read_ahead=True)
    rig.wait()
    assert rig.batches == []
