"""Kills, damaged files and failing disks cost reading time, and nothing else."""

import errno
import os
import random
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from strata.store import CheckpointKind, Layout
from strata.store.state import file as state_file
from tests.store.fakes import SCOPE, Chat, files_in, load, text
from tests.support.sweeps import sweep

ROOT = Path(__file__).parents[2]


def worker(folder, layout=Layout.SEGMENTS_AND_CHECKPOINTS, *, seed, rounds):
    arguments = (folder, layout.value, seed, rounds)
    return [sys.executable, "-m", "tests.store.worker", *map(str, arguments)]


class Replay:
    """An engine that keeps nothing, to learn what a worker's conversation was."""

    def serve(self, *_):
        return 0


@pytest.mark.parametrize("layout", Layout)
def test_a_kill_at_any_moment_loses_no_record(tmp_path, start, open_records, layout):
    moments, restored = random.Random(1), 0
    for seed in range(1, sweep(3, 18)):
        command = worker(tmp_path, layout, seed=seed, rounds=10_000)
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
            lines = [process.stdout.readline() for _ in range(moments.randint(2, 20))]
            time.sleep(moments.uniform(0, 0.01))
            process.kill()
            lines += process.stdout.readlines()
        assert process.returncode == -9

        engine, records, chat = start(layout), open_records(), Chat(seed)
        for line in lines[1:]:
            chat.tool_round(Replay())
            assert np.array_equal(records.tokens(line.split()[0]), chat.tokens)
        restored += engine.restore(chat.tokens) > len(chat.system)
        assert engine.store.stats().disk_bytes == sum(p.stat().st_size for p in files_in(tmp_path))
        engine.store.close()
        records.close()
    assert restored > 0


def flip_a_byte(path, rng):
    data = bytearray(path.read_bytes())
    # Half of the time in the header, which is a small part of the file.
    data[rng.randrange(rng.choice([100, len(data)]))] ^= 1 << rng.randrange(8)
    path.write_bytes(data)


def truncate(path, rng):
    os.truncate(path, rng.randrange(rng.choice([100, path.stat().st_size])))


def extend(path, rng):
    path.write_bytes(path.read_bytes() + rng.randbytes(10))


def delete(path, _):
    path.unlink()


def overwrite_with_another(path, rng):
    shutil.copy(rng.choice(sorted(set(path.parent.iterdir()) - {path})), path)


@pytest.mark.parametrize("layout", Layout)
@pytest.mark.parametrize("while_running", [False, True])
@pytest.mark.parametrize("damage", [flip_a_byte, truncate, extend, delete, overwrite_with_another])
def test_a_damaged_file_is_never_restored(tmp_path, start, layout, while_running, damage):
    rng, tokens = random.Random(1), text(1, 300)
    stops = {
        100: CheckpointKind.SYSTEM_END,
        200: CheckpointKind.PROMPT_END,
        300: CheckpointKind.REPLY_END,
    }
    for _ in range(5):
        engine = start(layout)
        for position, kind in stops.items():
            engine.save(tokens[:position], kind)
        engine.store.close()
        running = start(layout) if while_running else None
        damage(rng.choice(files_in(tmp_path)), rng)

        engine = running or start(layout)
        assert [engine.restore(tokens[:position]) for position in stops] != list(stops)
        engine.store.close()


@pytest.mark.parametrize("layout", Layout)
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_failed_writes_log_once_and_resume(tmp_path, start, monkeypatch, caplog, layout, code):
    def refuse(_):
        raise OSError(code, os.strerror(code))

    engine = start(layout, cache_ram_mib=1)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", refuse)
        for seed in range(1, 20):
            chat = Chat(seed)
            chat.user_turn(engine)
            assert [chat.tool_round(engine) for _ in range(3)] == [0, 0, 0]
        engine.store.wait_written()
    assert files_in(tmp_path) == []
    assert engine.store.stats().disk_bytes == 0
    assert caplog.text.count("cannot write cached state") == 1

    engine.store.close()
    assert chat.tool_round(start(layout)) == 0


@pytest.mark.parametrize("layout", Layout)
def test_a_file_that_cannot_be_opened_at_start_up_serves_the_next(
    tmp_path, start, monkeypatch, layout
):
    engine, chat = start(layout), Chat(1)
    chat.user_turn(engine)
    engine.store.close()
    files, read_header = files_in(tmp_path), state_file.read_header

    def refuse_the_first_tokens(*arguments):
        header = read_header(*arguments)
        if header.base is None:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return header

    with monkeypatch.context() as patch:
        patch.setattr(state_file, "read_header", refuse_the_first_tokens)
        starved = start(layout)
    assert starved.restore(chat.tokens) == 0
    assert starved.store.stats().disk_bytes == sum(path.stat().st_size for path in files)
    starved.store.close()
    assert chat.tool_round(start(layout)) == 0


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_snapshot_of_many_pieces_is_checked_and_then_mapped(tmp_path, start, is_damaged):
    tokens, blob = text(1, 10), np.random.default_rng(1).integers(256, size=3_000_001, dtype="u1")
    store = start(Layout.WHOLE, cache_ram_mib=0).store
    store.add_checkpoint(SCOPE, tokens, blob, CheckpointKind.PROMPT_END, np.ones(3, np.float32))
    if is_damaged:
        [path] = files_in(tmp_path)
        path.write_bytes(path.read_bytes().replace(blob[-9:].tobytes(), bytes(9)))
        assert load(store, tokens) is None and files_in(tmp_path) == []
    else:
        loaded = load(store, tokens)
        assert isinstance(loaded.checkpoint, np.memmap)
        assert np.array_equal(loaded.checkpoint, blob) and loaded.logits.tolist() == [1, 1, 1]


FILL = "(cat /dev/zero > {0}/filler 2> /dev/null; true)"
READ_ONLY = "mount -o remount,ro {0}"


@pytest.mark.parametrize("fault", [FILL, READ_ONLY], ids=["full", "read-only"])
@pytest.mark.parametrize("earlier_rounds", sweep([3], [0, 3]))
def test_a_real_disk_that_takes_no_writes(tmp_path, fault, earlier_rounds):
    def in_small_disk(*commands):
        script = " && ".join([f"mount -t tmpfs -o size=2m tmpfs {tmp_path}", *commands])
        command = ["unshare", "--mount", "sh", "-c", script]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)

    if not shutil.which("unshare") or in_small_disk().returncode:
        pytest.skip("cannot mount a tmpfs in a private namespace here")
    earlier = shlex.join(worker(tmp_path, seed=1, rounds=earlier_rounds)) + " > /dev/null"
    result = in_small_disk(
        earlier if earlier_rounds else "true",
        fault.format(tmp_path),
        shlex.join(worker(tmp_path, seed=2, rounds=5)),
    )

    assert result.returncode == 0, result.stderr
    known_records, *rounds = result.stdout.splitlines()
    assert int(known_records) == earlier_rounds
    first_reread = 0 if earlier_rounds else 200
    assert [int(line.split()[1]) for line in rounds] == [first_reread, 0, 0, 0, 0]
    assert "WARNING" in result.stderr
    assert "Traceback" not in result.stderr
