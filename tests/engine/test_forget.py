"""What is forgotten, or was never to be kept, is in no file; what shares its start is kept."""

import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from strata.engine.inbox import Errand
from strata.errors import EngineError
from tests.engine.rig import join, words
from tests.engine.test_reuse import main_modes

SCOPE = b"a" * 16
SHARED, SECRET = words(100, 1), words(60, 2)
DELETED = join(SHARED, SECRET)


@pytest.fixture
def disk(tmp_path):
    return {"cache_dir": tmp_path / "cache", "cache_disk_mib": 64}


def holders(folder, tokens):
    """The files that have any two of the tokens in a row."""
    pairs = [tokens[at : at + 2].tobytes() for at in range(len(tokens) - 1)]
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if any(map(path.read_bytes().__contains__, pairs))]


@main_modes
@pytest.mark.parametrize("is_on_disk", [False, True])
def test_a_forgotten_path_leaves_and_its_neighbour_reads_only_its_tail(
    start, disk, tmp_path, memory, snapshots, is_on_disk
):
    rig = start(memory, snapshots=snapshots, **disk)
    # Its first segment has both the shared tokens and its own.
    deleted = rig.ask(DELETED, words(3, 9))
    kept = rig.ask(join(SHARED, words(30, 3)), words(3, 8))
    rig.ask(join(DELETED[:130], words(20, 4)))
    if is_on_disk:
        rig.engine.close()
        assert holders(tmp_path, SECRET)
        rig = start(memory, snapshots=snapshots, **disk)

    rig.engine.forget(SCOPE, deleted.tokens, len(SHARED))
    assert holders(tmp_path, SECRET) == []
    again = rig.ask(DELETED, save_state=False)
    assert again.reuse.held_tokens == len(SHARED)
    rig.assert_exact(again)

    if not is_on_disk:
        rig.engine.close()
    # As a kill would leave it.
    copy = shutil.copytree(disk["cache_dir"], tmp_path / "copy")
    assert holders(tmp_path, SECRET) == []
    rig = start(memory, snapshots=snapshots, **disk | {"cache_dir": copy})
    neighbour = rig.ask(join(kept.tokens, words(5, 5)))
    assert neighbour.read == 5
    rig.assert_exact(neighbour)


@pytest.mark.parametrize("memory", ["attention", "glm+head"])
def test_no_state_of_the_forgotten_tokens_is_left_in_a_segment(start, memory):
    rig, fresh = start(memory, spec_type="auto"), start(memory.partition("+")[0])
    rig.submit(DELETED)
    rig.wait()
    rig.engine.forget(SCOPE, DELETED, len(SHARED))
    fresh.ask(SHARED)
    assert rig.engine.stats().store.ram_bytes == fresh.engine.stats().store.ram_bytes > 0
    assert all(len(sequence.tokens) == 0 for sequence in rig.engine._live._sequences)


def test_the_turn_before_a_forgotten_one_can_be_continued_after_a_restart(start, disk):
    rig = start(**disk)
    first = rig.ask(SHARED, words(3, 9))
    second = rig.ask(join(first.tokens, SECRET), words(3, 9))
    rig.engine.forget(SCOPE, second.tokens, len(first.tokens))
    rig.engine.close()
    assert start(**disk).ask(join(first.tokens, words(5, 3))).read == 5


@pytest.mark.parametrize("settings", [{"flash_attn": "on"}, {"prompt_cache": 0}])
def test_files_of_other_settings_go_too_but_not_another_scopes(start, disk, tmp_path, settings):
    rig, others = start(**disk), words(50, 3)
    rig.ask(DELETED)
    rig.ask(others, scope=b"b" * 16)
    rig.engine.close()
    [whole] = holders(tmp_path, SECRET)
    whole.with_name("0" * 32 + ".partial").write_bytes(whole.read_bytes()[:2000])

    rig = start(**disk | settings)
    rig.engine.forget(SCOPE, DELETED, 0)
    assert holders(tmp_path, DELETED) == []
    left_bytes = sum(path.stat().st_size for path in tmp_path.rglob("*.state"))
    assert rig.engine.stats().store.disk_bytes == left_bytes * ("flash_attn" in settings)
    rig.engine.close()
    assert start(**disk).ask(join(others, words(5, 4)), scope=b"b" * 16).read == 5


def test_a_file_that_cannot_be_deleted_is_an_error_until_it_can(start, disk, tmp_path, monkeypatch):
    def refuse(*_arguments, **_options):
        raise PermissionError(13, "Permission denied")

    rig = start(**disk)
    rig.ask(DELETED)
    rig.engine.close()
    rig = start(**disk)
    with monkeypatch.context() as patch, pytest.raises(EngineError, match="Permission denied"):
        patch.setattr(Path, "unlink", refuse)
        rig.engine.forget(SCOPE, DELETED, 0)
    rig.engine.forget(SCOPE, DELETED, 0)
    assert holders(tmp_path, DELETED) == []


def test_a_read_ahead_does_not_bring_it_back(start):
    rig, history = start(), join(DELETED, words(400, 3))
    with rig.together():
        running = rig.submit(history, read_ahead=True)
        waiting = rig.submit(join(DELETED, words(5, 4)), read_ahead=True)
        deletion = Errand(lambda: rig.engine._drop(SCOPE, DELETED[: len(SHARED) + 1]))
        rig.at_batch(2, lambda: rig.engine._inbox.put(deletion))
    assert (running.positions, waiting.reuse) == ([128, 256], None)
    assert rig.ask(history).reuse.held_tokens == len(SHARED)


def test_a_scopes_text_is_no_longer_drafted_from(start):
    rig = start("attention", spec_type="auto")
    rig.submit(DELETED, words(3, 9))
    rig.wait()
    sources = rig.engine._planner._sources
    assert sources.size_bytes > 0
    rig.engine.forget(SCOPE, DELETED, len(SHARED))
    assert sources.size_bytes == 0


@pytest.mark.parametrize("memory", ["hybrid", "attention"])
def test_a_one_off_writes_nothing(start, disk, tmp_path, memory):
    rig = start(memory, ctx_size=256, cache_ram_mib=0, **disk)
    with rig.together():
        rig.submit(words(20, 3), words(100, 9))
        one_off = rig.submit(DELETED[60:], np.tile(SECRET, 2), save_state=False)
    # It was preempted too.
    assert one_off.lost_tokens > 0
    rig.engine.close()
    assert holders(tmp_path, words(20, 3)) and not holders(tmp_path, SECRET)


def test_requests_go_on_while_a_scopes_state_is_compared_with_the_records(start):
    rig, served = start(), []
    rig.ask(DELETED)

    def is_kept(tokens):
        assert threading.current_thread().name != "strata-engine"
        served.append(rig.ask(words(20, 9), scope=b"b" * 16))
        return False

    rig.engine.forget_scope(SCOPE, is_kept)
    assert served
    assert rig.ask(DELETED).reuse.held_tokens == 0
