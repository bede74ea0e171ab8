"""The Rust core, each case beside a plain Python version: `pytest benches/test_core.py`."""

import sysconfig
from itertools import count, cycle, pairwise
from pathlib import Path

import numpy as np
import pytest

from strata._core import Budget, Drafter, StateIndex
from strata.llama import load_vocabulary
from strata.settings import Settings
from strata.store import CheckpointKind, Layout, RecordStore, StateStore
from tests.support.assets import vocabulary_path

SCOPE = b"scope"
LENGTH = 100_000
SYSTEM_LENGTH = 10_000
ROUNDS = 200
ROUND_ENDS = np.linspace(SYSTEM_LENGTH, LENGTH, ROUNDS, dtype=int).tolist()
BLOB = np.zeros(1, np.uint8)


def settings(**changes):
    return Settings(model=Path("unused"), **{"cache_disk_mib": 0, "cache_ram_mib": 8192} | changes)


def text(seed, length):
    return np.random.default_rng(seed).integers(0, 150_000, length, dtype=np.int32)


def history(number):
    return number.to_bytes(16, "little")


def add_record(store, number, tokens, parent=None):
    store.add(
        id=f"turn{number}",
        scope=SCOPE,
        history=history(number),
        parent=parent,
        tokens=tokens,
        aliases=[f"call{number}"],
        payload=bytes(200),
    )


class PlainTrie:
    """A compressed trie of lists: a node maps a first token to its edge and child."""

    def __init__(self):
        self.root = {}

    def append(self, tokens, start):
        """Add `tokens[start:]`, where an edge ends at `start`."""
        node, position = self.root, 0
        while position < start:
            edge, node = node[tokens[position]]
            position += len(edge)
        node[tokens[start]] = (tokens[start:], {})

    def match(self, tokens):
        node, position = self.root, 0
        while position < len(tokens) and tokens[position] in node:
            edge, node = node[tokens[position]]
            ahead = tokens[position : position + len(edge)]
            if ahead != edge:
                differences = (i for i, token in enumerate(ahead) if token != edge[i])
                return position + next(differences, len(ahead))
            position += len(edge)
        return position


@pytest.fixture(scope="module")
def segments():
    """(tokens, start): 999 conversations on one system text, then one of 200 rounds."""
    long = text(0, LENGTH)
    system = long[:SYSTEM_LENGTH]
    others = [np.concatenate([system, [-n], text(n, 2000)], dtype=np.int32) for n in range(1, 1000)]
    rounds = [(long[:end], start) for start, end in pairwise(ROUND_ENDS)]
    return [(system, 0), *((tokens, SYSTEM_LENGTH) for tokens in others), *rounds]


@pytest.fixture(scope="module")
def states(segments):
    store = StateStore(Layout.SEGMENTS_AND_CHECKPOINTS, b"model", settings())
    for tokens, start in segments:
        store.add_segment(SCOPE, tokens, start, BLOB)
        store.add_checkpoint(SCOPE, tokens, BLOB, CheckpointKind.REPLY_END)
    return store


@pytest.mark.benchmark(group="match 100,000 tokens among 1,000 conversations")
class TestMatch:
    def test_core(self, benchmark, states):
        assert benchmark(states.match, SCOPE, text(0, LENGTH)).position == LENGTH

    def test_python(self, benchmark, segments):
        trie = PlainTrie()
        for tokens, start in segments:
            trie.append(tokens.tolist(), start)
        assert benchmark(trie.match, text(0, LENGTH).tolist()) == LENGTH


@pytest.mark.benchmark(group="look up a frontier among 100,000 records")
class TestFrontier:
    @pytest.fixture(scope="class")
    @classmethod
    def records(cls):
        store, tokens = RecordStore(settings()), text(0, 50)
        for number in range(100_000):
            add_record(store, number, tokens)
        return store

    def test_core_by_history(self, benchmark, records):
        assert benchmark(records.under, history(54_321))[0].id == "turn54321"

    def test_core_by_call_id(self, benchmark, records):
        assert benchmark(records.named, SCOPE, "call54321").id == "turn54321"

    def test_python(self, benchmark):
        index, wanted = {history(n): [f"turn{n}"] for n in range(100_000)}, history(54_321)
        assert benchmark(lambda: index.get(wanted, [])[::-1]) == ["turn54321"]


@pytest.mark.benchmark(group="add one checkpoint and evict one")
@pytest.mark.parametrize("size", [1000, 100_000])
class TestEviction:
    def test_core(self, benchmark, size):
        index, numbers = StateIndex(segments=False, checkpoints=True), count()

        def add():
            tokens = np.full(4, next(numbers), np.int32)
            index.add_checkpoint(SCOPE, tokens, CheckpointKind.REPLY_END.value)

        def step():
            add()
            index.remove(index.victim(Budget.CHECKPOINTS, None))

        for _ in range(size):
            add()
        benchmark(step)
        assert index.total(Budget.CHECKPOINTS) == size

    def test_python(self, benchmark, size):
        """Credits differ, so the order of insertion is not the order of eviction: it scans."""
        expiries, numbers = {number: number for number in range(size)}, count(size)

        def step():
            number = next(numbers)
            expiries[number] = number
            del expiries[min(expiries, key=expiries.get)]

        benchmark(step)
        assert len(expiries) == size


@pytest.mark.benchmark(group="a record's 100,000 tokens, from a chain of 200")
class TestChain:
    @pytest.fixture
    def records(self, tmp_path):
        store = RecordStore(settings(cache_disk_mib=1, cache_dir=tmp_path))
        tokens = text(0, LENGTH)
        for number, end in enumerate(ROUND_ENDS):
            add_record(store, number, tokens[:end], f"turn{number - 1}")
        yield store
        store.close()

    def test_core_tokens(self, benchmark, records):
        assert len(benchmark(records.tokens, f"turn{ROUNDS - 1}")) == LENGTH

    def test_core_add_and_commit(self, benchmark, records):
        tokens, numbers = np.concatenate([text(0, LENGTH), text(1, 400)]), count(ROUNDS)
        benchmark(lambda: add_record(records, next(numbers), tokens, f"turn{ROUNDS - 1}"))
        assert np.array_equal(records.tokens(f"turn{ROUNDS}"), tokens)

    def test_python_tokens(self, benchmark):
        pieces = [piece.tolist() for piece in np.split(text(0, LENGTH), ROUND_ENDS[:-1])]
        assert len(benchmark(lambda: [token for piece in pieces for token in piece])) == LENGTH


@pytest.mark.benchmark(group="the store")
def test_renewing_a_path_of_200_checkpoints(benchmark, states):
    assert benchmark(states.mark, SCOPE, text(0, LENGTH), CheckpointKind.REPLY_END)


@pytest.mark.benchmark(group="the store")
def test_restart_and_load_8000_tokens_of_4_kib(benchmark, tmp_path):
    def open_store():
        on_disk = settings(cache_disk_mib=1024, cache_dir=tmp_path)
        return StateStore(Layout.SEGMENTS, b"model", on_disk)

    def restart():
        store = open_store()
        restore, segments = store.restore(SCOPE, tokens), []
        while not restore.is_done:
            segments.append(restore.take(None))
        store.close()
        return segments

    store, tokens = open_store(), text(0, 8000)
    for start in range(0, len(tokens), 400):
        store.add_segment(SCOPE, tokens[: start + 400], start, np.ones(400 * 4096, np.uint8))
    store.close()
    assert len(benchmark(restart)) == 20


@pytest.mark.parametrize("length", [LENGTH, 10 * LENGTH])
def test_propose_a_draft(benchmark, length):
    """In real code, whose common runs have many places. Every draft here is of full length."""
    vocabulary = load_vocabulary(vocabulary_path("qwen35"))
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    tokens = np.concatenate([vocabulary.tokenize(file.read_text()) for file in files])[:length]
    drafter = Drafter(2 * len(tokens), ())
    drafter.begin(tokens, tokens[:0], False)
    benchmark.extra_info["bytes a token"] = drafter.size_bytes / len(tokens)
    ends = np.linspace(100, len(tokens) - 100, 1000, dtype=int)
    replies = cycle([drafter.begin(tokens[end - 64 : end], tokens[:0], False) for end in ends])
    benchmark(lambda: drafter.propose(next(replies), (), 63))
