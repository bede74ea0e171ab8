"""What this process can have of the machine's cores and memory."""

import ctypes
import math
import os
import subprocess
import sys
from pathlib import Path

import psutil

_ROOT = Path("/")
# An ARM core with less than this share of the best one's capacity is an efficiency core.
_FAST_SHARE = 0.6


def available_cores(root: Path = _ROOT) -> int:
    """Physical performance cores that the process may run on, within its container's quota.

    llama.cpp's threads wait for each other at every operation, so a slow one slows them all.
    """
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        if (count := subprocess.run(command, capture_output=True).stdout.strip()).isdigit():
            return int(count)
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    cores = {
        _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in _fast_cpus(root, os.sched_getaffinity(0))
    }
    most = len(cores)
    for group in _control_groups(root):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if quota.isdigit() and period.isdigit():
            most = min(most, math.floor(int(quota) / int(period)))
    return max(most, 1)


def _fast_cpus(root: Path, allowed: set[int]) -> set[int]:
    # Only an Intel processor with two kinds of core has this file.
    if listed := _read(root / "sys/devices/cpu_core/cpus"):
        ranges = (part.split("-") for part in listed.split(","))
        fast = {cpu for ends in ranges for cpu in range(int(ends[0]), int(ends[-1]) + 1)}
        return allowed & fast or allowed
    cpus = root / "sys/devices/system/cpu"
    capacity = {cpu: int(_read(cpus / f"cpu{cpu}/cpu_capacity") or 0) for cpu in allowed}
    return {cpu for cpu in allowed if capacity[cpu] >= _FAST_SHARE * max(capacity.values())}


def free_bytes(root: Path = _ROOT) -> int:
    """RAM that can be had without swapping, within the container's limit. Cached files count."""
    free = int(psutil.virtual_memory().available)
    groups = [(group, "memory.max", ["anon", "shmem"]) for group in _control_groups(root)]
    groups.append((root / "sys/fs/cgroup/memory", "memory.limit_in_bytes", ["total_rss"]))
    for group, limit_file, used_keys in groups:
        if (limit := _read(group / limit_file)).isdigit():
            counts = dict(map(str.split, _read(group / "memory.stat").splitlines()))
            free = min(free, int(limit) - sum(int(counts.get(key, 0)) for key in used_keys))
    return max(free, 0)


def return_freed_memory() -> None:
    """glibc keeps what is freed in the middle of its heaps, where no other process can have it."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def total_bytes() -> int:
    return int(psutil.virtual_memory().total)


def free_swap_bytes() -> int:
    return int(psutil.swap_memory().free)


def _control_groups(root: Path) -> list[Path]:
    """The process's own, and those above it."""
    own = Path(_read(root / "proc/self/cgroup").rpartition("0::/")[2])
    return [root / "sys/fs/cgroup" / group for group in (own, *own.parents)]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
