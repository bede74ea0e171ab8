"""Cores and memory, on made-up machines."""

import os
import sys

import pytest

from strata.system.machine import available_cores, free_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they are Linux machines")
CPUS = "sys/devices/system/cpu"


def machine(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


TWINS = {f"{CPUS}/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        (TWINS | {"sys/fs/cgroup/cpu.max": "max 100000"}, 4),
        (TWINS | {"sys/fs/cgroup/cpu.max": "250000 100000"}, 2),
        (TWINS | {"sys/fs/cgroup/cpu.max": "1 9"}, 1),
        (TWINS | {"sys/devices/cpu_core/cpus": "0-2,4-5,6"}, 3),
        (TWINS | {"sys/devices/cpu_core/cpus": "16-19"}, 4),
        ({f"{CPUS}/cpu{n}/cpu_capacity": [400, 870, 1024][n // 3] for n in range(8)}, 5),
    ],
)
def test_threads_are_fast_physical_cores_within_the_quota(tmp_path, monkeypatch, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    assert available_cores(machine(tmp_path, files)) == cores


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": 9000, "memory.stat": "anon 3000\nfile 4000\nshmem 1000"},
        {"a/memory.max": 8000, "a/memory.stat": "anon 3000", "a/b/memory.max": "max"},
        {"memory/memory.limit_in_bytes": 6000, "memory/memory.stat": "total_rss 1000"},
    ],
)
def test_free_memory_is_within_the_containers_limit(tmp_path, files):
    limits = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert free_bytes(machine(tmp_path, limits | {"proc/self/cgroup": "0::/a/b"})) == 5000
