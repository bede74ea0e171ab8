"""Records and documents in SQLite, as docs/storage.md describes it.

The database is a journal of what is in RAM. It is read once, at start-up.
"""

import logging
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64

from strata.errors import StartupError
from strata.store.folders import open_private

log = logging.getLogger(__name__)

# Schema 1 is the same without images, so migrating changes only the number.
SCHEMA_VERSION = 2
_READ_ONLY = "immutable=1"

_SCHEMA = f"""
BEGIN;
CREATE TABLE records (
    id TEXT NOT NULL UNIQUE, scope BLOB NOT NULL, history BLOB NOT NULL, parent TEXT,
    shared INTEGER NOT NULL, tokens BLOB NOT NULL, aliases TEXT NOT NULL, payload BLOB NOT NULL,
    checksum BLOB NOT NULL
);
CREATE TABLE documents (
    scope BLOB NOT NULL, name TEXT NOT NULL, parent TEXT, body BLOB NOT NULL,
    checksum BLOB NOT NULL, UNIQUE (scope, name)
);
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
_ADD_RECORD = "INSERT OR IGNORE INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
# An update keeps the rowid, so that a parent still comes before its children.
_PUT_DOCUMENT = """
INSERT INTO documents VALUES (?, ?, ?, ?, ?) ON CONFLICT (scope, name)
DO UPDATE SET parent = excluded.parent, body = excluded.body, checksum = excluded.checksum
"""


class RecordRow(NamedTuple):
    id: str
    scope: bytes
    history: bytes
    parent: str | None
    shared: int
    tokens: bytes
    aliases: str
    payload: bytes


class DocumentRow(NamedTuple):
    scope: bytes
    name: str
    parent: str | None
    body: bytes


# A record's id, or a document's scope and name.
Key = str | tuple[bytes, str]


class Database:
    """The caller locks."""

    def __init__(self) -> None:
        self._connection: sqlite3.Connection | None = None
        self._file: tuple[Path, os.stat_result] | None = None
        self._version = 0
        self.is_writable = False

    def read(self, path: Path) -> Iterator[RecordRow | DocumentRow]:
        """Open it, and give the sound rows one by one, oldest first.

        Raises StartupError only for a database of a newer version.
        """
        try:
            try:
                connection = self.open(path)
                yield from (RecordRow(*row) for row in _sound_rows(connection, "records"))
                yield from (DocumentRow(*row) for row in _sound_rows(connection, "documents"))
            except sqlite3.DatabaseError as error:
                if not _is_damage(error):
                    raise
                self._disconnect()
                _move_aside(path, error)
        except (OSError, sqlite3.Error) as error:
            log.warning("cannot open the records in %s: %s", path, error)

    def open(self, path: Path) -> sqlite3.Connection:
        self.close()
        if not path.exists():
            # SQLite gives its side files the permissions of this one.
            os.close(open_private(path, os.O_CREAT | os.O_WRONLY))
        # A full disk has no room for the shared index, which exclusive locking does without.
        # A read-only one cannot even be locked.
        for options, locking in (("mode=rw", "NORMAL"), ("mode=rw", "EXCLUSIVE")):
            try:
                return self._open_with(path, options, locking)
            except sqlite3.OperationalError as error:
                if _is_damage(error):
                    raise
        return self._open_with(path, _READ_ONLY, "NORMAL")

    def was_deleted(self) -> bool:
        """Whether the file that was opened is no longer at its path."""
        try:
            return self._file is not None and not os.path.samestat(
                self._file[0].stat(), self._file[1]
            )
        except FileNotFoundError:
            return True

    def write(self, changes: Iterable[tuple[Key, RecordRow | DocumentRow | None]]) -> None:
        """All or nothing. A key without a row is deleted."""
        assert self._connection is not None
        with self._connection as connection:
            for key, row in changes:
                if row is not None:
                    statement = _ADD_RECORD if isinstance(row, RecordRow) else _PUT_DOCUMENT
                    connection.execute(statement, (*row, _checksum(row)))
                elif isinstance(key, str):
                    connection.execute("DELETE FROM records WHERE id = ?", (key,))
                else:
                    connection.execute("DELETE FROM documents WHERE scope = ? AND name = ?", key)
            # Only now, so that an older database still opens on a full or read-only disk.
            if self._version < SCHEMA_VERSION:
                connection.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
        self._version = SCHEMA_VERSION

    def scrub(self) -> None:
        """Leave no byte of a deleted row in the file or its log."""
        assert self._connection is not None
        try:
            # `secure_delete` misses the copies that a row leaves as it moves between pages.
            self._connection.execute("VACUUM")
        finally:
            [is_busy, *_] = self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if is_busy:
            raise sqlite3.OperationalError("another process is reading the log")

    def close(self) -> None:
        self._disconnect()
        self._file = None

    def _disconnect(self) -> None:
        self.is_writable = False
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _open_with(self, path: Path, options: str, locking: str) -> sqlite3.Connection:
        connection = _connect(path, options)
        try:
            connection.execute(f"PRAGMA locking_mode = {locking}")
            self._version = _version(connection, path)
            connection.execute("PRAGMA journal_mode = WAL")
            # In WAL mode this survives a killed process without an fsync for every turn.
            connection.execute("PRAGMA synchronous = NORMAL")
            # For a disk that has no room for `scrub`'s copy.
            connection.execute("PRAGMA secure_delete = ON")
            if self._version == 0:
                connection.executescript(_SCHEMA)
            self._file = path, path.stat()
        except BaseException:
            connection.close()
            raise
        self._connection, self.is_writable = connection, options != _READ_ONLY
        return connection


def _sound_rows(connection: sqlite3.Connection, table: str) -> Iterator[sqlite3.Row]:
    damaged = []
    for row in connection.execute(f"SELECT rowid, * FROM {table} ORDER BY rowid"):
        if _checksum(row[1:-1]) == row[-1]:
            yield row[1:-1]
        else:
            damaged.append((row[0],))
    if damaged:
        log.warning("dropped %d %s that fail their checksum", len(damaged), table)
        with suppress(sqlite3.OperationalError), connection:
            connection.executemany(f"DELETE FROM {table} WHERE rowid = ?", damaged)


def count_rows(path: Path) -> list[int]:
    """Records and documents. Raises sqlite3.Error, or StartupError for a newer version.

    It works beside a running server.
    """
    with closing(_connect(path, "mode=rw")) as connection:
        query = "SELECT (SELECT count(*) FROM records), (SELECT count(*) FROM documents)"
        return list(connection.execute(query).fetchone()) if _version(connection, path) else [0, 0]


def _connect(path: Path, options: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?{options}"
    connection = sqlite3.connect(uri, uri=True, check_same_thread=False)
    # Damaged text must fail its row's checksum, not the whole query.
    connection.text_factory = lambda data: data.decode(errors="replace")
    return connection


def _version(connection: sqlite3.Connection, path: Path) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if version > SCHEMA_VERSION:
        raise StartupError(
            f"{path} is from a newer Strata (schema {version}, and this one reads "
            f"{SCHEMA_VERSION}): upgrade, or choose another --cache-dir"
        )
    return version


def _checksum(values: Iterable[object]) -> bytes:
    checksum = xxh3_64()
    for value in values:
        data = value if isinstance(value, bytes) else b"" if value is None else str(value).encode()
        checksum.update(len(data).to_bytes(8, "little"))
        checksum.update(data)
    return checksum.digest()


def _is_damage(error: sqlite3.DatabaseError) -> bool:
    # A plain error from these fixed statements means that the tables are not what they should be.
    damage = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF in damage


def _move_aside(path: Path, error: Exception) -> None:
    aside = path.with_name(f"{path.name}.damaged-{time.time_ns()}")
    for suffix in ("-wal", "-shm", ""):
        if (file := path.with_name(path.name + suffix)).exists():
            file.rename(aside.with_name(aside.name + suffix))
    log.error("the record database is damaged (%s); moved it to %s and started anew", error, aside)
