"""Several jobs at once: batching, waiting, preempting, cancelling and failing."""

import threading

import pytest

from strata.engine import engine as engine_module
from strata.engine.scheduler import Scheduler
from strata.engine.state.cache import StateCache
from strata.engine.state.memory import Memory
from strata.errors import EngineError, InvalidRequestError, OverloadedError
from tests.engine.rig import (
    MEMORIES,
    PATIENCE_SECONDS,
    ROUNDING,
    SOME_MEMORIES,
    Client,
    cold_logits,
    join,
    words,
)
from tests.support.sweeps import sweep

MAIN_MEMORIES = ("hybrid", "attention", "sliding")


@pytest.mark.parametrize("memory", MEMORIES)
def test_replies_share_batches(start, memory):
    rig = start(memory, parallel=3)
    with rig.together():
        clients = [rig.submit(words(20 + seed, seed), words(6, 9)) for seed in range(4)]
    assert rig.batches[:7] == [[20, 21, 22]] + [[1, 1, 1]] * 6
    rig.assert_exact(*clients)


def test_a_long_read_gives_way_to_replies_and_to_a_tool_round(start):
    rig = start()
    agent = rig.ask(words(30, 1))
    with rig.together():
        reply = rig.submit(words(10, 2), words(3, 9))
        long_read = rig.submit(words(1400, 3))
        tool_round = rig.submit(join(agent.tokens, words(200, 4)))
    sizes = [sorted(batch) for batch in rig.batches]
    assert sizes == [[10, 128, 200], [1, 128], [1, 128], [1, 128], [13], [512], [363]]
    rig.assert_exact(reply, long_read, tool_round)


@pytest.mark.parametrize(
    ("flash_attn", "batches"), [("off", [[253], [512], [271]]), ("on", [[512], [460], [64]])]
)
def test_a_long_read_is_cut_to_suit_the_attention(start, flash_attn, batches):
    rig = start("attention", flash_attn=flash_attn)
    prompt = words(1039, 1)
    rig.ask(prompt[:3])
    client = rig.ask(prompt)
    assert rig.batches == batches
    rig.assert_exact(client)


def test_long_reads_take_turns(start):
    rig = start(batch_size=64)
    with rig.together():
        longer, shorter = rig.submit(words(640, 1)), rig.submit(words(128, 2))
        progress = []
        rig.before_batch = lambda: progress.append(shorter.done.is_set())
    assert progress.index(True) == 4
    rig.assert_exact(longer, shorter)


@pytest.mark.parametrize(
    ("memory", "snapshots"),
    [*((memory, "auto") for memory in sweep(SOME_MEMORIES, MEMORIES)), ("hybrid", "whole")],
)
def test_jobs_that_arrive_together_read_a_shared_prefix_once(start, memory, snapshots):
    rig = start(memory, snapshots=snapshots)
    with rig.together():
        clients = [rig.submit(join(words(300, 1), words(20, s)), words(4, 9)) for s in range(2, 7)]
    assert [client.read for client in clients] == [320, 20, 20, 20, 20]
    assert rig.decoded == 300 + 5 * 24
    rig.assert_exact(*clients)


@pytest.mark.parametrize("memory", ["hybrid", "attention"])
def test_equal_and_shorter_prompts_follow_too(start, memory):
    rig = start(memory)
    with rig.together():
        clients = [rig.submit(words(200, 1)[:size], words(2, 9)) for size in (200, 200, 100)]
    assert [client.read for client in clients] == [200, memory == "attention", 1]
    rig.assert_exact(*clients)


def test_a_follower_goes_on_alone_if_its_leader_is_cancelled(start):
    rig = start(batch_size=64)
    with rig.together():
        leader, follower = (rig.submit(join(words(300, 1), words(20, s))) for s in (2, 3))
        rig.at_batch(2, lambda: rig.engine.cancel(leader.job))
    assert (follower.reuse.cached_tokens, rig.decoded) == (128, 320)
    rig.assert_exact(follower)


@pytest.mark.parametrize("memory", SOME_MEMORIES)
def test_a_job_that_does_not_fit_waits(start, memory):
    rig = start(memory, ctx_size=512)
    with rig.together():
        clients = [rig.submit(words(500, seed), words(12, 9)) for seed in (1, 2)]
    assert all(len(batch) == 1 for batch in rig.batches)
    assert rig.decoded == 2 * 512
    rig.assert_exact(*clients)


@pytest.mark.parametrize(
    ("memory", "settings", "fields", "rereads"),
    [
        *((memory, {}, {}, False) for memory in MAIN_MEMORIES),
        ("hybrid", {"snapshots": "whole"}, {}, False),
        ("hybrid", {}, {"save_state": False}, True),
        ("hybrid", {"prompt_cache": 0}, {}, True),
        ("sliding", {"cache_ram_mib": 0}, {}, True),
    ],
)
def test_replies_that_outgrow_the_context_are_preempted(start, memory, settings, fields, rereads):
    rig = start(memory, ctx_size=128, **settings)
    with rig.together():
        clients = [rig.submit(words(30, seed), words(40, 9), **fields) for seed in (1, 2, 3)]
    assert rig.batches[1] == [1, 1, 1]
    assert [len(client.tokens) for client in clients] == [70, 70, 70]
    assert (rig.decoded > 3 * 70) == rereads
    assert rig.decoded == 3 * 70 + sum(client.lost_tokens for client in clients)
    rig.assert_exact(*clients)


def test_windows_as_long_as_the_context_are_not_forked(start):
    # 20 private windows would not fit the cache, though the shared prefix would.
    rig = start("sliding", ctx_size=256, parallel=20)
    assert not rig.engine.memory.can_fork
    with rig.together():
        clients = [rig.submit(join(words(130, 1), words(2, s)), words(2, 9)) for s in range(2, 22)]
    assert sum(client.read for client in clients) == 130 + 20 * 2
    rig.assert_exact(clients[-1])


def reply_beside_a_neighbour(rig, **fields):
    """The neighbour, the reply, and the error in each row of logits that it got in low cells."""
    rows, replies = [], []

    class Watcher(Client):
        def advance(self, logits):
            if rig.engine._live._map.span < 100:
                rows.append((self.tokens, logits.copy()))
            return super().advance(logits)

    def reply():
        replies.append(rig.submit(words(50, 2), words(8, 9), driver=Watcher, **fields))

    with rig.together():
        neighbour = rig.submit(words(1000, 1), words(2, 9))
        rig.at_batch(3, reply)
    errors = [abs(row - cold_logits(rig.memory, tokens)).max() for tokens, row in rows]
    return neighbour, replies[0], errors


@pytest.mark.parametrize("memory", MAIN_MEMORIES)
def test_a_reply_moves_to_low_cells_once_its_neighbour_has_ended(start, memory):
    rig = start(memory)
    neighbour, _, errors = reply_beside_a_neighbour(rig)
    assert len(errors) >= 4 and max(errors) < ROUNDING
    assert (rig.decoded, rig.engine._live._map.span) == (1002 + 58, 58)
    again = rig.ask(join(neighbour.tokens, words(5, 3)))
    assert (again.read, rig.engine._live._map.span) == (5, 1007)
    rig.assert_exact(again)


def test_a_reply_whose_state_may_not_be_stored_stays_where_it_is(start):
    rig = start("attention")
    _, reply, errors = reply_beside_a_neighbour(rig, save_state=False)
    assert (errors, rig.decoded) == ([], 1002 + 58)
    rig.assert_exact(reply)


@pytest.mark.parametrize("memory", SOME_MEMORIES)
def test_a_reply_stays_where_it_shares_high_cells_with_one_that_cannot_move(start, memory):
    rig, shared, replies = start(memory), words(50, 2), []
    rig.ask(join(shared, words(5, 3)), system_end=50)

    def reply(seed, **fields):
        replies.append(rig.submit(join(shared, words(5, seed)), words(12, 9), **fields))

    def one_off_and_then_another():
        reply(4, save_state=False)
        rig.at_batch(2, lambda: reply(5))

    with rig.together():
        rig.submit(words(1000, 1), words(4, 9))
        rig.at_batch(3, one_off_and_then_another)
    rig.wait()
    assert [(each.read, each.lost_tokens) for each in replies] == [(5, 0), (5, 0)]
    rig.assert_exact(*replies)


def test_a_move_that_fails_costs_its_job_a_prefill(start, monkeypatch):
    def refuse(*_arguments):
        raise EngineError("refused")

    rig = start()
    monkeypatch.setattr(Memory, "restore", refuse)
    _, reply, _ = reply_beside_a_neighbour(rig)
    assert rig.decoded - (1002 + 58) == reply.lost_tokens > 0
    rig.assert_exact(reply)


@pytest.mark.parametrize("memory", [*MAIN_MEMORIES, "recurrent"])
def test_a_cancelled_read_is_not_repeated(start, memory):
    rig = start(memory, batch_size=64)
    with rig.together():
        first = rig.submit(words(400, 1))
        rig.at_batch(3, lambda: rig.engine.cancel(first.job))
    assert (first.error, first.advances, first.positions) == (None, 0, [64, 128, 192])
    rig.ask(words(20, 2))
    again = rig.ask(words(400, 1))
    assert again.read == 400 - 192
    rig.assert_exact(again)


def test_a_cancelled_reply_stops_and_a_cancelled_wait_never_starts(start):
    rig = start(parallel=1)
    with rig.together():
        running, queued = rig.submit(words(20, 1), words(50, 9)), rig.submit(words(20, 2))
        rig.at_batch(4, lambda: [rig.engine.cancel(c.job) for c in (running, queued)])
    assert (len(rig.batches), queued.reuse) == (4, None)
    assert rig.ask(join(running.tokens, words(5, 3))).reuse.cached_tokens == 23


def test_a_full_queue_refuses_jobs_but_not_read_aheads(start):
    rig = start(parallel=1, max_queue=2)
    seen = []
    with rig.together():
        for seed in range(3):
            rig.submit(words(10, seed))
        with pytest.raises(OverloadedError):
            rig.submit(words(10, 3))
        rig.submit(words(10, 4), read_ahead=True)
        rig.at_batch(1, lambda: seen.append(rig.engine.stats()))
    assert (seen[0].queued, seen[0].running) == (2, 1)
    assert rig.ask(words(10, 3)).read == 10


def test_a_failed_batch_fails_only_the_jobs_in_it(start):
    rig = start(parallel=1)
    with rig.together():
        failed, spared = (rig.submit(words(20, seed), words(5, 9)) for seed in (1, 2))
        rig.at_batch(3, lambda: -3)
    assert isinstance(failed.error, EngineError)
    rig.assert_exact(spared, rig.ask(words(20, 1), words(5, 9)))


@pytest.mark.parametrize("method", ["started", "progressed", "advance", "ended"])
@pytest.mark.parametrize("raised", [KeyError("oops"), InvalidRequestError("no")])
def test_a_driver_that_raises_fails_alone(start, method, raised):
    def fail(self, argument):
        getattr(Client, method)(self, argument)
        raise raised

    rig = start()
    with rig.together():
        failed = rig.submit(words(20, 1), words(2, 9), driver=type("C", (Client,), {method: fail}))
        spared = rig.submit(words(20, 2), words(2, 9))
    expected = EngineError if isinstance(raised, KeyError) else InvalidRequestError
    assert isinstance(failed.error, type(None) if method == "ended" else expected)
    rig.assert_exact(spared)


def test_a_reply_past_the_context_fails_alone(start):
    rig = start(ctx_size=64)
    client = rig.submit(words(60, 1), words(10, 9))
    rig.wait()
    assert "outgrew the context" in str(client.error)
    rig.assert_exact(rig.ask(words(60, 1)))


def test_the_engine_outlives_a_fault_of_its_own(start, monkeypatch):
    rig = start()
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "_make_room", None)
        client = rig.submit(words(20, 1))
        rig.wait()
    assert isinstance(client.error, EngineError)
    rig.assert_exact(rig.ask(words(20, 1)))


def test_a_fault_while_one_job_starts_spares_those_that_wait(start, monkeypatch):
    rig = start()

    def fail_once(*_arguments, **_options):
        patch.undo()
        raise MemoryError

    with monkeypatch.context() as patch, rig.together():
        patch.setattr(StateCache, "resume", fail_once)
        first, second = rig.submit(words(20, 1)), rig.submit(words(20, 2))
    assert isinstance(first.error, EngineError)
    rig.assert_exact(second)


def test_the_driver_hears_of_the_end_before_the_reply_is_saved(start):
    rig, seen = start(), []

    class Watcher(Client):
        def advance(self, logits):
            seen.append(rig.engine.stats().store.checkpoints)
            return super().advance(logits)

        def ended(self, error):
            seen.append(rig.engine.stats().store.checkpoints)
            super().ended(error)

    rig.ask(words(20, 1), words(1, 9), driver=Watcher)
    assert (seen, rig.engine.stats().store.checkpoints) == ([0, 1, 1], 2)


def test_closing_ends_every_job_and_saves_what_was_read(start, tmp_path):
    settings = {"cache_dir": tmp_path, "cache_disk_mib": 64, "batch_size": 64, "parallel": 1}
    rig = start(**settings)
    closer = threading.Thread(target=rig.engine.close)

    def close():
        closer.start()
        rig.engine._inbox.wait(PATIENCE_SECONDS)

    rig.at_batch(2, close)
    clients = [rig.submit(words(400, 1))]
    assert clients[0].done.wait(PATIENCE_SECONDS)
    closer.join()
    assert isinstance(clients[0].error, OverloadedError)
    with pytest.raises(OverloadedError):
        rig.submit(words(5, 2))
    assert start(**settings).ask(words(400, 1)).read == 400 - 128


def test_state_goes_to_disk_only_after_a_pause(start, tmp_path, monkeypatch):
    monkeypatch.setattr(engine_module, "IDLE_SECONDS", PATIENCE_SECONDS)
    rig = start(cache_dir=tmp_path, cache_disk_mib=64)
    store, told = rig.engine._store, threading.Event()
    idle = store.idle
    monkeypatch.setattr(store, "idle", lambda: (idle(), told.set()))
    client = rig.ask(words(50, 1))
    assert not told.is_set()

    monkeypatch.setattr(engine_module, "IDLE_SECONDS", 0.01)
    rig.ask(join(client.tokens, words(5, 2)))
    assert told.wait(PATIENCE_SECONDS)
    store.wait_written()
    assert rig.engine.stats().store.written_bytes > 0
