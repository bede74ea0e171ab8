"""Records and documents, in RAM and across restarts."""

import resource
import shutil
import sqlite3
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest

from strata.errors import StartupError
from strata.store.records import store as records_module
from strata.store.records.database import SCHEMA_VERSION
from strata.tokens import common_prefix
from tests.store.fakes import SCOPE, add_record, join, text
from tests.support.assets import ROOT
from tests.support.process import wait_for
from tests.support.sweeps import full_only, sweep


@pytest.fixture(autouse=True)
def _no_wait_for_a_dying_server(monkeypatch):
    monkeypatch.setattr("strata.system.signals._DYING_SECONDS", 0)


@pytest.fixture
def database(tmp_path):
    return tmp_path / "cache" / "records.sqlite3"


def run_sql(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


@pytest.mark.parametrize("restart", [False, True])
def test_records_are_found_by_history_id_and_alias(open_records, restart):
    store = open_records()
    first = text(1, 100)
    second = join(first[:90], text(2, 30))
    add_record(store, "a", first, aliases=["call_1"], payload=b"turn a")
    add_record(store, "retry", first[:95])
    add_record(store, "b", second, parent="a", history=b"g" * 16)
    if restart:
        store.close()
        store = open_records()

    assert [record.id for record in store.under(b"h" * 16)] == ["retry", "a"]
    assert store.named(SCOPE, "call_1").payload == b"turn a"
    assert store.named(SCOPE, "b").parent == "a"
    assert np.array_equal(store.tokens("b"), second)
    assert store.named(b"another scope", "a") is store.named(b"another scope", "call_1") is None
    assert store.named(SCOPE, "\ud800") is store.tokens("unknown") is None


def test_a_deep_chain_holds_each_token_once(open_records, database):
    depth = sweep(500, 3000)
    store, tokens = open_records(), text(1, 5 * depth)
    for n in range(1, depth + 1):
        add_record(store, f"r{n}", tokens[: 5 * n], parent=f"r{n - 1}")
    store.close()
    assert run_sql(database, "SELECT sum(length(tokens)) FROM records") == [(tokens.nbytes,)]
    assert np.array_equal(open_records().tokens(f"r{depth}"), tokens)


def test_the_least_used_conversation_is_evicted_from_its_end(open_records, monkeypatch, caplog):
    monkeypatch.setattr(records_module, "RECORDS_BOUND_BYTES", 20_000)
    caplog.set_level("INFO")
    store = open_records()
    for name in "ab":
        tokens = text(ord(name), 2000)
        add_record(store, f"{name}1", tokens[:1000])
        add_record(store, f"{name}2", tokens, parent=f"{name}1")
    store.tokens("a2")
    add_record(store, "c1", text(3, 1000))
    store.close()

    monkeypatch.undo()
    kept = {record.id for record in open_records().under(b"h" * 16)}
    assert kept == {"a1", "a2", "b1", "c1"}
    assert "evicted the 1 least recently used records" in caplog.text


def test_threads_share_the_store(open_records):
    store = open_records()

    def converse(agent):
        tokens = text(agent, 500)
        for n in range(1, 51):
            add_record(store, f"{agent}-{n}", tokens[: 10 * n], parent=f"{agent}-{n - 1}")
        return np.array_equal(store.tokens(f"{agent}-50"), tokens)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(converse, range(4)))


def test_documents_are_replaced_deleted_and_kept_apart(open_records):
    store = open_records()
    store.put_document(SCOPE, "kept", b"old")
    store.put_document(SCOPE, "kept", b"new")
    store.put_document(SCOPE, "gone", b"body")
    assert not store.delete_document(b"another scope", "gone")
    assert store.delete_document(SCOPE, "gone")
    store.close()

    store = open_records()
    assert store.document(SCOPE, "kept") == b"new"
    assert store.document(SCOPE, "gone") is store.document(b"another scope", "kept") is None


def test_a_document_outlives_its_children(open_records, monkeypatch):
    monkeypatch.setattr(records_module, "DOCUMENTS_BOUND_BYTES", 35_000)
    store = open_records()
    for name, parent in [("root", None), ("child", "root"), ("x", None), ("y", None)]:
        store.put_document(SCOPE, name, bytes(10_000), parent)
    assert store.document(SCOPE, "child") is None
    assert store.document(SCOPE, "root") is not None


def test_a_second_server_is_refused_until_the_first_closes(open_records):
    first = open_records()
    with pytest.raises(StartupError, match="another Strata server is using"):
        open_records()
    open_records(cache_disk_mib=0)
    first.close()
    open_records()


def test_no_disk_budget_writes_nothing(open_records, tmp_path):
    store = open_records(cache_disk_mib=0)
    add_record(store, "a", text(1, 10))
    store.put_document(SCOPE, "name", b"body")
    assert store.named(SCOPE, "a").id == "a"
    assert list(tmp_path.iterdir()) == []


def test_the_database_is_private(open_records, database):
    add_record(open_records(), "a", text(1, 10))
    assert stat.S_IMODE(database.parent.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in database.parent.iterdir()} == {0o600}


def test_a_newer_database_is_refused_and_left_alone(open_records, database):
    open_records().close()
    run_sql(database, f"PRAGMA user_version = {SCHEMA_VERSION + 1}")
    before = database.read_bytes()
    with pytest.raises(StartupError, match="newer Strata"):
        open_records()
    assert database.read_bytes() == before


@pytest.mark.parametrize("damaged", [slice(0, 100), slice(4096, 8192)])
def test_a_damaged_database_is_moved_aside(open_records, database, caplog, damaged):
    store = open_records()
    add_record(store, "a", text(1, 10))
    store.close()
    data = bytearray(database.read_bytes())
    data[damaged] = b"\xff" * len(data[damaged])
    database.write_bytes(data)

    store = open_records()
    add_record(store, "b", text(2, 10))
    store.close()
    [aside] = database.parent.glob("*.damaged-*[0-9]")
    assert aside.read_bytes() == data
    assert str(aside) in caplog.text
    assert [record.id for record in open_records().under(b"h" * 16)] == ["b"]


def test_an_altered_row_is_dropped_with_what_leans_on_it(open_records, database, caplog):
    store, tokens = open_records(), text(1, 30)
    for n in (1, 2, 3):
        add_record(store, f"r{n}", tokens[: 10 * n], parent=f"r{n - 1}")
    store.close()
    run_sql(database, "UPDATE records SET tokens = zeroblob(40) WHERE id = 'r2'")

    assert [record.id for record in open_records().under(b"h" * 16)] == ["r1"]
    assert "fail their checksum" in caplog.text
    assert run_sql(database, "SELECT id FROM records") == [("r1",)]


def test_a_folder_that_cannot_be_made_only_costs_persistence(open_records, database, caplog):
    database.parent.write_text("a file in the folder's place")
    store = open_records()
    add_record(store, "a", text(1, 10))
    assert store.named(SCOPE, "a") is not None
    assert "only as long as this process" in caplog.text


def test_the_folder_may_be_deleted_under_a_server(open_records, database):
    store = open_records()
    shutil.rmtree(database.parent)
    add_record(store, "a", text(1, 10))
    assert store.named(SCOPE, "a") is not None


def test_a_deleted_folder_gets_its_records_and_its_lock_again(open_records, database):
    store, tokens = open_records(), text(1, 20)
    add_record(store, "a", tokens[:10])
    store.put_document(SCOPE, "name", b"body")
    shutil.rmtree(database.parent)
    add_record(store, "b", tokens, parent="a")
    with pytest.raises(StartupError, match="another Strata server"):
        open_records()
    store.close()
    store = open_records()
    assert np.array_equal(store.tokens("b"), tokens)
    assert store.document(SCOPE, "name") == b"body"


@contextmanager
def no_room():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("goes_on", [True, False])
def test_what_a_full_disk_missed_is_written_once_there_is_room(open_records, database, goes_on):
    store, tokens = open_records(), text(1, 30)
    add_record(store, "a", tokens[:10])
    store.put_document(SCOPE, "deleted", b"body")
    with no_room():
        add_record(store, "b", tokens[:20], parent="a")
        assert store.delete_document(SCOPE, "deleted")
    if goes_on:
        add_record(store, "c", tokens, parent="b")
    rows = [("a",), ("b",), *[("c",)] * goes_on]
    wait_for(lambda: run_sql(database, "SELECT id FROM records ORDER BY rowid") == rows, "the rows")
    assert run_sql(database, "SELECT name FROM documents") == []


@full_only
def test_records_take_about_their_bound_of_ram_also_at_start_up(tmp_path):
    for step in ("fill", "open"):
        command = [sys.executable, "-m", "tests.store.records_ram", step, tmp_path]
        ratio = float(subprocess.check_output(command, cwd=ROOT))
        assert 0.8 < ratio < 1.25, step


def test_a_records_tokens_are_compared_with_the_others_of_its_scope(open_records):
    rng, store, sequences = np.random.default_rng(0), open_records(cache_disk_mib=0), {}
    store.add(
        id="x",
        scope=b"other",
        history=b"",
        parent=None,
        tokens=np.zeros(99, np.int32),
        aliases=(),
        payload=b"",
    )
    for n in range(60):
        parent = str(rng.integers(n + 1))
        start = sequences.get(parent, np.zeros(0, np.int32))
        added = rng.integers(2, size=rng.integers(6), dtype=np.int32)
        sequences[str(n)] = join(start[: rng.integers(len(start) // 2, len(start) + 1)], added)
        add_record(store, str(n), sequences[str(n)], parent=parent)
    for id in reversed(list(sequences)):
        tokens = sequences.pop(id)
        naive = max((common_prefix(tokens, other) for other in sequences.values()), default=0)
        assert store.shared_with_others(id) == naive
        assert store.remove(id)


def test_a_record_with_children_cannot_be_removed(open_records):
    store = open_records()
    add_record(store, "a", text(1, 10))
    add_record(store, "b", text(1, 20), parent="a")
    assert [store.remove(id) for id in "abab"] == [False, True, True, False]


def files_hold(database, data):
    return any(data in path.read_bytes() for path in database.parent.iterdir())


def test_a_scrub_leaves_no_byte_of_a_deleted_row_and_keeps_the_order(open_records, database):
    store, rng = open_records(), np.random.default_rng(0)
    secrets = {str(n): f"<secret {n}>".encode() for n in range(200)}
    for id, secret in secrets.items():
        add_record(store, id, text(1, 3), payload=secret * int(rng.integers(1, 600)))
    deleted = rng.permutation(list(secrets))[:150].tolist()
    assert all(map(store.remove, deleted))
    store.scrub()
    assert [id for id, secret in secrets.items() if files_hold(database, secret)] == (
        kept := [id for id in secrets if id not in deleted]
    )
    store.close()
    assert [record.id for record in open_records().under(b"h" * 16)] == kept[::-1]


def test_a_scrub_that_a_full_disk_missed_follows_once_there_is_room(open_records, database):
    store = open_records()
    store.put_document(SCOPE, "name", b"<secret>")
    with no_room():
        store.delete_document(SCOPE, "name")
        store.scrub()
        assert files_hold(database, b"<secret>")
    wait_for(lambda: not files_hold(database, b"<secret>"), "the scrub")


def test_a_scrub_that_failed_is_tried_again(open_records, database, monkeypatch):
    monkeypatch.setattr(records_module, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr("strata.store.records.journal.SCRUB_PAUSE_SECONDS", 0)
    store = open_records()
    store.put_document(SCOPE, "name", b"<secret>")
    store.delete_document(SCOPE, "name")
    with no_room():
        store.scrub()
        assert files_hold(database, b"<secret>")
    wait_for(lambda: not files_hold(database, b"<secret>"), "the scrub", 20)
