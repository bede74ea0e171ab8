"""Keeps the database in step with what is in RAM, through a full disk or a deleted folder."""

import logging
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from strata.store.folders import DATABASE_FILE, FolderLock
from strata.store.records.database import Database, DocumentRow, Key, RecordRow

log = logging.getLogger(__name__)

# Even a scrub that fails holds up every reply that ends meanwhile.
SCRUB_PAUSE_SECONDS = 30.0


class Journal:
    """Notes which rows have changed, until they are written. The caller locks.

    `row_of` gives a key's row as it is now, or None once it is gone. `keys` gives them all, with
    parents before their children.
    """

    def __init__(
        self,
        folder: FolderLock,
        row_of: Callable[[Key], RecordRow | DocumentRow | None],
        keys: Callable[[], Iterable[Key]],
    ) -> None:
        self._folder, self._row_of, self._keys = folder, row_of, keys
        self._path: Path = folder.path / DATABASE_FILE
        self._database = Database()
        # True for a row that the database has never had.
        self._changed: dict[Key, bool] = {}
        self._is_failing = False
        self.needs_scrub = False
        self.scrub_again_at = 0.0

    @property
    def is_behind(self) -> bool:
        return bool(self._changed) or self.needs_scrub

    def rows(self) -> Iterator[RecordRow | DocumentRow]:
        """Open the database, and give what it holds."""
        return self._database.read(self._path)

    def note(self, key: Key, is_new: bool) -> None:
        if self._changed.setdefault(key, is_new) and not is_new and self._row_of(key) is None:
            del self._changed[key]

    def flush(self) -> None:
        if not self._changed:
            return
        try:
            self._reopen()
            self._database.write((key, self._row_of(key)) for key in self._changed)
        except (OSError, sqlite3.Error) as error:
            reason = (
                "another server has the folder" if isinstance(error, BlockingIOError) else error
            )
            if not self._is_failing:
                log.warning("cannot write records; they wait in RAM until that mends: %s", reason)
            self._is_failing = True
            return
        if self._is_failing:
            log.info("wrote the %d records and documents that were waiting", len(self._changed))
        self._changed, self._is_failing = {}, False

    def scrub(self) -> None:
        """If it is needed, and all deletions are written. It reads nothing that is in RAM."""
        if self.needs_scrub and not self._changed and self._database.is_writable:
            try:
                self._database.scrub()
                self.needs_scrub = False
            except sqlite3.Error as error:
                log.warning("cannot yet clear deleted records out of %s: %s", self._path, error)
                self.scrub_again_at = time.monotonic() + SCRUB_PAUSE_SECONDS

    def close(self) -> None:
        self.flush()
        self.scrub()
        self._database.close()
        self._folder.release()

    def _reopen(self) -> None:
        if self._database.was_deleted():
            log.warning("%s was deleted; writing it again", self._path)
            self._database.close()
            self._changed = dict.fromkeys([*self._keys(), *self._changed], False)
        if not self._database.is_writable:
            self._folder.renew()
            self._database.open(self._path)
