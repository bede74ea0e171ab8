"""How many threads this process can keep busy."""

import math
import os
from pathlib import Path


def available_cores(system: Path = Path("/sys")) -> int:
    """Physical cores that the process may run on, within its container's CPU quota.

    llama.cpp's threads wait for each other at every operation, so one too many slows them all.
    """
    if not hasattr(os, "sched_getaffinity"):
        count = os.cpu_count() or 1
        return count if count <= 4 else count // 2
    cores = {
        _read(system / f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    quota, _, period = _read(system / "fs/cgroup/cpu.max").partition(" ")
    if quota.isdigit() and period.isdigit():
        return max(1, min(len(cores), math.floor(int(quota) / int(period))))
    return len(cores)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
