"""One job's size, its disk and its faults are its own."""

import errno
import threading

import pytest

from strata.engine.state.checkpoints import CheckpointPolicy
from strata.engine.state.memory import Memory
from strata.errors import EngineError
from strata.llama.batch import Span
from strata.store import StateStore
from strata.store.state.folder import StateFolder
from tests.engine.rig import (
    PATIENCE_SECONDS,
    ROUNDING,
    SOME_MEMORIES,
    Client,
    cold_logits,
    join,
    words,
)
from tests.store.fakes import load


def noting(events, name):
    class Noting(Client):
        def started(self, reuse):
            events.append(f"{name} starts")
            super().started(reuse)

        def ended(self, error):
            events.append(f"{name} ends")
            super().ended(error)

    return Noting


@pytest.mark.parametrize("memory", SOME_MEMORIES)
def test_what_fits_goes_first_and_the_large_job_loses_nothing_by_it(start, memory):
    rig, events = start(memory, ctx_size=512), []
    jobs = {"long": (20, 30), "large": (480, 2), "hello": (5, 2), "longer": (20, 60)}
    with rig.together():
        clients = [
            rig.submit(words(prompt, seed), words(reply, 9), driver=noting(events, name))
            for seed, (name, (prompt, reply)) in enumerate(jobs.items(), 1)
        ]
    assert events[3:] == ["hello ends", "long ends", "large starts", "large ends", "longer ends"]
    assert sum(client.lost_tokens for client in clients) == 0
    rig.assert_exact(*clients)


def test_a_reply_goes_on_while_another_jobs_state_is_read_from_disk(start, tmp_path, monkeypatch):
    settings = {"cache_dir": tmp_path, "cache_disk_mib": 64}
    before = start(**settings)
    first = before.ask(words(200, 1), words(2, 9))
    before.engine.close()
    rig, read, released = start(**settings), StateFolder.read, threading.Event()
    monkeypatch.setattr(StateFolder, "read", lambda *args: (released.wait(), read(*args))[1])
    restored = rig.submit(join(first.tokens, words(5, 2)))
    other = rig.submit(words(20, 3), words(5, 9))
    try:
        assert other.done.wait(PATIENCE_SECONDS) and restored.reuse is None
    finally:
        released.set()
    rig.wait()
    assert restored.read == 5
    rig.assert_exact(restored, other)


def two_conversations(rig):
    """They share a system text, and neither is live afterwards."""
    prompts = [join(words(100, 1), words(60, seed)) for seed in (2, 3)]
    clients = [rig.ask(prompt, words(2, 9), system_end=100) for prompt in prompts]
    rig.ask(words(20, 4))
    return clients


@pytest.mark.parametrize("memory", SOME_MEMORIES)
def test_a_restore_that_is_refused_once_loses_nothing(start, memory, monkeypatch):
    rig = start(memory)
    first, _ = two_conversations(rig)

    def refuse_once(*_arguments):
        monkeypatch.setattr(Memory, "restore", restore)
        raise EngineError("refused")

    restore = Memory.restore
    monkeypatch.setattr(Memory, "restore", refuse_once)
    assert rig.ask(join(first.tokens, words(5, 5))).read == 5


@pytest.mark.parametrize("memory", SOME_MEMORIES)
def test_state_that_is_refused_goes_alone(start, memory):
    rig = start(memory)
    spared, damaged = two_conversations(rig)
    restore = load(rig.engine._store, damaged.tokens, scope=damaged.job.scope)
    restore.segments[-1].blob[:16] = 255
    again = rig.ask(join(damaged.tokens, words(5, 5)))
    assert 100 <= again.reuse.cached_tokens < len(damaged.tokens)
    assert rig.ask(join(spared.tokens, words(5, 5))).read == 5
    rig.assert_exact(again)


@pytest.mark.parametrize("memory", SOME_MEMORIES)
@pytest.mark.parametrize("error", [OSError(errno.EMFILE, "Too many open files"), MemoryError()])
def test_files_that_cannot_be_read_now_cost_one_prefill_and_stay(
    start, memory, error, tmp_path, monkeypatch
):
    def fail(*_arguments):
        raise error

    settings = {"cache_dir": tmp_path, "cache_disk_mib": 64}
    before = start(memory, **settings)
    first = before.ask(words(100, 1), words(2, 9))
    before.engine.close()
    rig, files = start(memory, **settings), set(tmp_path.rglob("*.state"))
    with monkeypatch.context() as patch:
        patch.setattr(StateFolder, "read", fail)
        starved = rig.ask(join(first.tokens, words(5, 2)), save_state=False)
    assert starved.reuse.cached_tokens == 0
    assert set(tmp_path.rglob("*.state")) == files
    later = rig.ask(join(first.tokens, words(5, 3)))
    assert later.read == 5
    rig.assert_exact(starved, later)


def test_no_pin_outlives_a_fault(start, monkeypatch):
    rig, pins, make = start(), set(), StateStore.pin

    def counted(*arguments):
        pins.add(pin := make(*arguments))
        pin.callback(pins.discard, pin)
        return pin

    done = CheckpointPolicy.take_due

    def fail_at_the_end(policy, sequence, *rest):
        return done(policy, sequence, *rest) if len(sequence.tokens) < 20 else 1 / 0

    monkeypatch.setattr(StateStore, "pin", counted)
    monkeypatch.setattr(CheckpointPolicy, "take_due", fail_at_the_end)
    client = rig.submit(words(20, 2))
    rig.wait()
    assert (client.error, pins) == (None, set())


def test_a_fork_that_waits_for_the_disk_leaves_room_for_its_sources_window(
    start, tmp_path, monkeypatch
):
    """A long prefill fills all the cells for windows, and llama.cpp reuses none that is shared."""
    settings, shared = {"cache_dir": tmp_path, "cache_disk_mib": 64, "parallel": 2}, words(800, 1)
    before = start("sliding", **settings)
    first = before.ask(join(shared, words(100, 2)), words(2, 9))
    before.engine.close()
    rig, read, forks = start("sliding", **settings), StateFolder.read, []
    monkeypatch.setattr(StateFolder, "read", lambda *args: (source.done.wait(), read(*args))[1])

    class Source(Client):
        def advance(self, logits):
            if not self.advances:
                forks.append(rig.submit(join(first.tokens, words(5, 4))))
            return super().advance(logits)

    source = rig.submit(join(shared, words(20, 5)), words(40, 9), driver=Source)
    rig.wait()
    rig.assert_exact(source, *forks)
    assert forks[0].read == 5


def test_a_window_whose_cells_lie_apart_is_whole_for_a_long_batch(start):
    """As another request leaves them: | 120 of the window | 256 that are free | its last 8 |"""
    memory, tokens = start("sliding").engine.memory, words(400, 1)

    def evaluate(sequence, first, end):
        for at in range(first, end, most := memory.context.options.batch_tokens):
            [row] = memory.evaluate([Span(sequence, at, tokens[at : min(at + most, end)], True)])
        return row

    evaluate(0, 0, 120)
    evaluate(1, 0, 256)
    evaluate(0, 120, 128)
    memory.truncate(1, 0)
    assert abs(evaluate(0, 128, 400) - cold_logits("sliding", tokens)).max() < ROUNDING


def test_a_hybrids_window_is_whole_beside_a_chunk_of_another_length(start):
    """llama.cpp cuts such a batch into pieces, whatever its size."""
    rig = start("lfm2-sliding", parallel=2, ubatch_size=128)
    tokens = [words(300, 1), words(300, 2)]
    for lengths in ((3, 60), (50, 7), (20, 61), (62, 30), (9, 55), (40, 64)):
        with rig.together():
            clients = [
                rig.submit(join(own, words(length, 3)), words(9, 4))
                for own, length in zip(tokens, lengths, strict=True)
            ]
        rig.assert_exact(*clients)
        assert all(len(set(batch)) == 1 for batch in rig.batches)
        tokens = [client.tokens for client in clients]


@pytest.mark.parametrize("status", [-2, -3])
def test_a_gpu_that_fails_a_batch_ends_the_engine(start, monkeypatch, status):
    """It may have left the state of sequences outside that batch half moved."""
    rig = start()
    monkeypatch.setattr(rig.engine.memory.context._weights, "gpu_layers", 1)
    rig.at_batch(1, lambda: status)
    client = rig.submit(words(20, 1))
    rig.engine._thread.join(PATIENCE_SECONDS)
    assert isinstance(client.error, EngineError) and rig.engine.has_died
