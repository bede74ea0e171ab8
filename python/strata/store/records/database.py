"""Records and documents in SQLite: schema version 1, as docs/storage.md describes it.

The database is a journal of what is in RAM. It is read once, at start-up, and a failure to write
it costs only what would be remembered after a restart.
"""

import logging
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64

from strata.errors import StartupError
from strata.store.folders import open_private

log = logging.getLogger(__name__)

SCHEMA_VERSION = 1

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
_ADD_RECORD = "INSERT OR REPLACE INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)"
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


@dataclass(slots=True)
class Contents:
    """The sound rows, oldest first."""

    records: list[RecordRow] = field(default_factory=list)
    documents: list[DocumentRow] = field(default_factory=list)


class Database:
    """Writes nothing until `open` has succeeded. The caller locks."""

    def __init__(self) -> None:
        self._connection: sqlite3.Connection | None = None
        self._failing = False

    def open(self, path: Path) -> Contents:
        """Raises StartupError only for a database of a newer version."""
        try:
            try:
                return self._open_somehow(path)
            except sqlite3.DatabaseError as error:
                if not _is_damage(error):
                    raise
                _move_aside(path, error)
                return self._open_somehow(path)
        except (OSError, sqlite3.Error) as error:
            log.warning("records will last only as long as this process: %s: %s", path, error)
            return Contents()

    def add_record(self, row: RecordRow) -> None:
        self._write(_ADD_RECORD, [(*row, _checksum(row))])

    def delete_records(self, ids: Iterable[str]) -> None:
        self._write("DELETE FROM records WHERE id = ?", [(id,) for id in ids])

    def put_document(self, row: DocumentRow) -> None:
        self._write(_PUT_DOCUMENT, [(*row, _checksum(row))])

    def delete_document(self, scope: bytes, name: str) -> None:
        self._write("DELETE FROM documents WHERE scope = ? AND name = ?", [(scope, name)])

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _open_somehow(self, path: Path) -> Contents:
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
        return self._open_with(path, "immutable=1", "NORMAL")

    def _open_with(self, path: Path, options: str, locking: str) -> Contents:
        connection = self._connection = _connect(path, options)
        try:
            connection.execute(f"PRAGMA locking_mode = {locking}")
            is_new = _version(connection, path) == 0
            connection.execute("PRAGMA journal_mode = WAL")
            # In WAL mode this survives a killed process without an fsync for every turn.
            connection.execute("PRAGMA synchronous = NORMAL")
            if is_new:
                connection.executescript(_SCHEMA)
            return Contents(
                [RecordRow(*row) for row in self._sound_rows(connection, "records")],
                [DocumentRow(*row) for row in self._sound_rows(connection, "documents")],
            )
        except BaseException:
            self.close()
            raise

    def _sound_rows(self, connection: sqlite3.Connection, table: str) -> Iterator[sqlite3.Row]:
        damaged = []
        for row in connection.execute(f"SELECT rowid, * FROM {table} ORDER BY rowid"):
            if _checksum(row[1:-1]) == row[-1]:
                yield row[1:-1]
            else:
                damaged.append((row[0],))
        if damaged:
            log.warning("dropped %d %s that fail their checksum", len(damaged), table)
            self._write(f"DELETE FROM {table} WHERE rowid = ?", damaged)

    def _write(self, statement: str, rows: Iterable[tuple[object, ...]]) -> None:
        if self._connection is None:
            return
        try:
            with self._connection:
                self._connection.executemany(statement, rows)
        except sqlite3.Error as error:
            if not self._failing:
                log.warning("cannot write records, so a restart will lose new ones: %s", error)
            self._failing = True
        else:
            self._failing = False


class RowCounts(NamedTuple):
    records: int
    documents: int


def count_rows(path: Path) -> RowCounts:
    """Works beside a running server. Raises sqlite3.Error, or StartupError for a newer version."""
    with closing(_connect(path, "mode=rw")) as connection:
        if _version(connection, path) == 0:
            return RowCounts(0, 0)
        query = "SELECT (SELECT count(*) FROM records), (SELECT count(*) FROM documents)"
        return RowCounts(*connection.execute(query).fetchone())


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
