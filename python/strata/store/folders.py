"""The cache folder's layout, its privacy and its locks."""

import fcntl
import os
from pathlib import Path

STATE_FOLDER = "state"
DATABASE_FILE = "records.sqlite3"


def make_private_folder(path: Path) -> None:
    """Create the folder for this user alone. One that exists is left as it is."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)


def open_private(path: str | Path, flags: int) -> int:
    """An `opener` for files that hold conversations."""
    return os.open(path, flags, 0o600)


class FolderLock:
    """An exclusive lock that needs no file, and that the kernel frees if the process dies.

    Raises BlockingIOError if the folder is taken.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor: int | None = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.release()
            raise

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
