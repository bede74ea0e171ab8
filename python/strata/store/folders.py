"""The cache folder's layout, its privacy and its locks."""

import os
from contextlib import suppress
from pathlib import Path

import filelock

from strata.errors import StartupError
from strata.system.signals import IS_POSIX, once_freed

STATE_FOLDER = "state"
DATABASE_FILE = "records.sqlite3"
_LOCK_FILE = "lock"


def make_private_folder(path: Path) -> None:
    """Create the folder for this user alone. One that exists is left as it is."""
    path.mkdir(mode=0o700, parents=True, exist_ok=True)


def open_private(path: str | Path, flags: int) -> int:
    """An `opener` for files that hold conversations."""
    return os.open(path, flags, 0o600)


class FolderLock:
    """An exclusive lock that the kernel frees once its holders have died.

    Raises BlockingIOError if the folder is taken. `descriptor` is one that already holds the lock.
    """

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        self.path = path
        self._descriptor = descriptor
        # Windows cannot lock a folder, so a file in it stands in. Nor can that be deleted.
        self._file = None if IS_POSIX else _locked_file(path / _LOCK_FILE)
        if IS_POSIX and descriptor is None:
            self._descriptor = _locked(path)

    def descriptors(self) -> list[int]:
        """For a child, which holds the lock with it. The folder may have been deleted since."""
        try:
            self.renew()
        except OSError:
            # Whoever writes there will try too, and say what is wrong.
            return []
        return [] if self._descriptor is None else [self._descriptor]

    def renew(self) -> None:
        """If the folder was deleted, make it and lock it again."""
        if self._file:
            return
        with suppress(FileNotFoundError):
            if self._descriptor and os.path.samestat(os.fstat(self._descriptor), self.path.stat()):
                return
        make_private_folder(self.path)
        descriptor = _locked(self.path)
        self.release()
        self._descriptor = descriptor

    def release(self) -> None:
        if self._file:
            self._file.release()
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None


def lock_cache_folder(path: Path) -> FolderLock | None:
    """None if the folder cannot be made."""
    try:
        make_private_folder(path)
        return once_freed(lambda: FolderLock(path))
    except BlockingIOError:
        raise StartupError(
            f"another Strata server is using {path}: "
            "give this one its own --cache-dir, or --cache-disk 0"
        ) from None
    except OSError:
        return None


def _locked_file(path: Path) -> filelock.BaseFileLock:
    lock = filelock.FileLock(path, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise BlockingIOError(f"{path} is locked") from None
    return lock


def _locked(path: Path) -> int:
    import fcntl

    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
