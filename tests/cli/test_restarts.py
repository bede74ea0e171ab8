"""A real `strata serve` that is stopped, killed, and started on a damaged or unusable disk.

The client drops reasoning, so a prompt goes on from the last reply's ids only if that turn's
record survived. `ColdModel.error` asserts this of every round.
"""

import os
import random
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from copy import deepcopy

import httpx
import pytest

from strata.store.state.file import SUFFIX
from tests.cli.loop import FLAGS, ToolLoop
from tests.support.assets import scripted
from tests.support.cold import TOLERANCE, ColdModel
from tests.support.process import PATIENCE_SECONDS, STRATA, launch, wait_for
from tests.support.programs import program, unavailable
from tests.support.sweeps import full_only, sweep

KILLS_PER_FOLDER = sweep(1, 25)
FOLDER_SEEDS = sweep([1], [1, 2])
MAX_ROUNDS = 10


@pytest.fixture(scope="module")
def cold():
    with closing(ColdModel(scripted())) as model:
        yield model


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    """The folder of a server that got SIGTERM after three rounds, and that conversation."""
    folder, loop = tmp_path_factory.mktemp("cache"), ToolLoop(0)
    with launch(scripted(), *FLAGS, cache_dir=folder) as server:
        assert [loop.play(server) for _ in range(3)] == [False, True, True]
        assert server.stop() == 0
    return folder, loop


@pytest.fixture
def saved(stopped, tmp_path):
    folder, loop = stopped
    return shutil.copytree(folder, tmp_path / "cache"), deepcopy(loop)


def state_files(folder):
    return sorted(folder.glob("state/*/*"))


def half_written(folder):
    return any(path.suffix != SUFFIX for path in state_files(folder))


def go_on(folder, loop, cold, command=STRATA):
    """Two more rounds on a new process. Gives whether the first read only the floor."""
    with launch(scripted(), *FLAGS, cache_dir=folder, command=command) as server:
        warm = loop.play(server)
        assert loop.play(server)
        assert server.stop() == 0
    assert "Traceback" not in server.log
    assert cold.error(*loop.replies) < TOLERANCE
    return warm


@full_only
def test_a_restart_after_sigterm_reads_the_floor(saved, cold):
    assert go_on(*saved, cold)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def alter(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 0x40
    path.write_bytes(data)


@pytest.mark.parametrize("damage", sweep([alter], [truncate, alter, os.unlink]))
@pytest.mark.parametrize("which", sweep([slice(None)], [slice(None), slice(0, None, 2)]))
def test_damaged_state_costs_only_a_read(saved, cold, damage, which):
    folder, loop = saved
    for path in state_files(folder)[which]:
        damage(path)
    warm = go_on(folder, loop, cold)
    assert not (warm and which == slice(None))


@pytest.mark.parametrize(
    "mount",
    [
        pytest.param('mount --bind "$0" "$0" && mount -o remount,bind,ro "$0"', marks=full_only),
        'cd "$0" && mount -t tmpfs -o size=32m none "$0" && cp -a . "$0" && cd / '
        '&& ! cat /dev/zero 2>/dev/null > "$0/filler"',
    ],
    ids=["read-only", "full"],
)
def test_an_unwritable_disk_still_gives_what_it_holds(saved, cold, mount):
    folder, loop = saved
    # The mounts exist for the server's process alone.
    shell = [program("unshare"), "--user", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*shell, mount, folder]).returncode:
        unavailable("this user may not mount in a namespace of their own")
    assert subprocess.run([*shell, f'{mount} && ! echo x > "$0/x"', folder]).returncode == 0
    assert go_on(folder, loop, cold, [*shell, f'{mount} && exec "$@"', folder, *STRATA])


def keep_busy(server, loops, first_seed):
    with suppress(httpx.TransportError):
        while True:
            if not loops or len(loops[-1].replies) == MAX_ROUNDS:
                loops.append(ToolLoop(first_seed + len(loops)))
            loops[-1].play(server)


def kill_during_a_write(server, folder):
    deadline = time.monotonic() + PATIENCE_SECONDS
    working = server.working
    while time.monotonic() < deadline:
        if half_written(folder):
            working.suspend()
            wait_for(lambda: working.status() == "stopped", "it to stop")
            if half_written(folder):
                server.process.kill()
                working.kill()
                return
            working.resume()
        time.sleep(0.0005)
    raise TimeoutError("no state file was written")


def kill_repeatedly(folder, seed):
    """Gives the conversations, each of which has had one more round since the last kill."""
    moments, agents = random.Random(seed), ([], [])
    # With so little RAM, state goes to disk in the middle of the loop.
    flags = (*FLAGS, "--cache-ram", 2)
    for kill in range(KILLS_PER_FOLDER):
        with ThreadPoolExecutor() as pool, launch(scripted(), *flags, cache_dir=folder) as server:
            work = [pool.submit(keep_busy, server, a, 1000 * n) for n, a in enumerate(agents)]
            wait_for(lambda: any(loop.replies[1:] for loop in agents[0]), "a second round")
            time.sleep(moments.uniform(0, 1))
            if kill % 5 == 0:
                kill_during_a_write(server, folder)
            server.kill()
            for future in work:
                future.result()
        assert "Traceback" not in server.log

    loops = [loop for agent in agents for loop in agent]
    with launch(scripted(), *flags, cache_dir=folder) as server:
        assert not half_written(folder)
        for loop in loops:
            loop.play(server)
    return loops


def test_kills_lose_no_finished_turn_and_change_no_reply(tmp_path, cold):
    # Two folders at once, since most of the time goes to starting Python.
    with ThreadPoolExecutor() as pool:
        runs = [pool.submit(kill_repeatedly, tmp_path / str(seed), seed) for seed in FOLDER_SEEDS]
    for loops in (run.result() for run in runs):
        assert any(len(loop.replies) > 1 for loop in loops)
        assert max(cold.error(*loop.replies) for loop in loops) < TOLERANCE
