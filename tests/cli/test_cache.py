"""`strata cache list` and `strata cache clear`."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from strata.cli import main
from tests.store.fakes import SCOPE, Chat, add_record, files_in, text


@pytest.fixture
def run(tmp_path):
    def run(*arguments):
        folder = str(tmp_path / "cache")
        return CliRunner().invoke(main, ["cache", *arguments, "--cache-dir", folder])

    return run


@pytest.fixture
def server(start, open_records):
    """Stores with one conversation on disk. Call the result to stop them."""
    records, engine = open_records(), start()
    Chat(1).user_turn(engine)
    add_record(records, "a", text(1, 10))
    records.put_document(SCOPE, "response", b"body")
    engine.store.idle()
    engine.store.wait_written()

    def stop():
        engine.store.close()
        records.close()

    return stop


def test_a_missing_folder_is_empty_and_stays_missing(run, tmp_path):
    assert "Nothing is cached" in run("list").output
    assert run("clear").exit_code == 0
    assert list(tmp_path.iterdir()) == []


def test_beside_a_server_list_works_and_clear_is_refused(run, server, tmp_path):
    listed = run("list").output
    assert "6 files" in listed
    assert "1 turns, 1 stored responses" in listed
    refused = run("clear")
    assert refused.exit_code == 1
    assert "stop it first" in refused.output
    assert len(files_in(tmp_path)) == 6


def test_list_names_the_model_of_the_state_and_the_converted_models(run, server, tmp_path):
    converted = tmp_path / "cache" / "models" / "owner--repo-Q4_0.gguf"
    converted.parent.mkdir()
    converted.write_bytes(bytes(3 * 1024 * 1024))
    _, state, _, model = run("list").output.splitlines()
    assert "model.gguf: 6 files" in state
    assert model.split()[:4] == ["model", "3.0", "MiB", "models/owner--repo-Q4_0.gguf,"]


@pytest.mark.parametrize("name", ["Coder", "large.gguf", "large", "models/large.gguf"])
def test_one_models_state_is_listed_and_cleared(run, server, start, tmp_path, name):
    server()
    engine = start(fingerprint=b"other", model=Path("large.gguf"), alias="coder")
    Chat(1).user_turn(engine)
    engine.store.close()
    _, state = run("list", name).output.splitlines()
    assert "large.gguf (coder): 6 files" in state
    assert (run("clear", "larg").exit_code, run("clear", name).exit_code) == (1, 0)
    _, state, records = run("list").output.splitlines()
    assert "model.gguf: 6 files" in state
    assert "1 turns" in records


def test_state_whose_model_was_not_noted_is_listed_too(run, server, tmp_path):
    (label,) = tmp_path.glob("cache/state/*.model")
    label.unlink()
    assert "an unnamed model: 6 files" in run("list").output


def test_clear_leaves_models_and_files_that_are_not_ours(run, server, start, tmp_path):
    server()
    kept = [tmp_path / "cache" / name for name in ("models/a.gguf", "state/notes/todo.txt")]
    for path in kept:
        path.parent.mkdir()
        path.write_bytes(bytes(2 * 1024 * 1024))
    start(cache_disk_mib=1).store.close()

    assert "Freed" in run("clear").output
    assert sorted(path for path in tmp_path.rglob("*") if path.is_file()) == kept


def test_state_only_keeps_the_records(run, server, open_records, tmp_path):
    server()
    assert run("clear", "--state-only").exit_code == 0
    assert files_in(tmp_path) == []
    assert open_records().named(SCOPE, "a") is not None


def test_list_reports_a_damaged_database_and_leaves_it(run, server, tmp_path):
    server()
    database = tmp_path / "cache" / "records.sqlite3"
    database.write_text("not a database, " * 100)
    assert "unreadable" in run("list").output
    assert database.read_text().startswith("not a database")
