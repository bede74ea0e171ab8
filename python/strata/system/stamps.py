"""Telling that a file may have been written, without reading it."""

from pathlib import Path
from typing import NamedTuple


class Stamp(NamedTuple):
    inode: int
    size_bytes: int
    modified_ns: int
    # A copy can keep the time above, but not this one.
    changed_ns: int


def stamp_of(path: Path) -> Stamp | None:
    """None for a file that is gone."""
    try:
        status = path.stat()
    except OSError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
