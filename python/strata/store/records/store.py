"""Frontier records and documents: indexed in RAM, and journalled to SQLite."""

import json
import logging
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from strata._core import Record, RecordIndex
from strata.errors import StartupError
from strata.settings import MIB, Settings
from strata.store.folders import DATABASE_FILE, FolderLock, make_private_folder
from strata.store.records.database import Contents, Database, DocumentRow, RecordRow
from strata.store.records.documents import Documents
from strata.tokens import Tokens, packed

log = logging.getLogger(__name__)

RECORDS_BOUND_BYTES = 256 * MIB
DOCUMENTS_BOUND_BYTES = 128 * MIB


class RecordStore:
    """Thread-safe. It holds the cache folder's lock, so that one server has the folder."""

    def __init__(self, settings: Settings) -> None:
        self._lock = threading.Lock()
        self._index = RecordIndex()
        self._database = Database()
        self._folder_lock = _lock_folder(settings.cache_dir) if settings.cache_disk_mib else None
        contents = Contents()
        if self._folder_lock is not None:
            try:
                contents = self._database.open(settings.cache_dir / DATABASE_FILE)
            except StartupError:
                self.close()
                raise
        orphans = [row.id for row in contents.records if not self._insert(row)]
        if orphans:
            log.warning("dropped %d records whose earlier turns are lost", len(orphans))
            self._database.delete_records(orphans)
        self._shrink()
        self._documents = Documents(self._database, contents.documents, DOCUMENTS_BOUND_BYTES)

    def add(
        self,
        *,
        id: str,
        scope: bytes,
        history: bytes,
        parent: str | None,
        tokens: Tokens,
        aliases: Sequence[str],
        payload: bytes,
    ) -> None:
        """Commit a record. `tokens` is the whole sequence; what the parent has is not kept twice.

        Records are immutable: a second one with the same id is ignored.
        """
        tokens = packed(tokens)
        with self._lock:
            shared = 0 if parent is None else self._index.shared_with(parent, tokens)
            own = tokens[shared:].astype("<i4").tobytes()
            names = json.dumps(list(aliases))
            row = RecordRow(id, scope, history, parent, shared, own, names, payload)
            if self._insert(row):
                self._database.add_record(row)
                self._shrink()

    def under(self, history: bytes) -> list[Record]:
        """The turns generated after that history, newest first."""
        with self._lock:
            return self._index.under(history)

    def named(self, scope: bytes, name: str) -> Record | None:
        """By id or alias."""
        with self._lock:
            try:
                return self._index.named(scope, name)
            except UnicodeEncodeError:
                # A client's name with a lone surrogate, which no record has.
                return None

    def tokens(self, id: str) -> Tokens | None:
        """The record's whole sequence. This counts as a use of it and of its ancestors."""
        with self._lock:
            return self._index.tokens(id)

    def put_document(self, scope: bytes, name: str, body: bytes, parent: str | None = None) -> None:
        """Add a document, or replace its body. A parent is not evicted before its children."""
        with self._lock:
            self._documents.put(DocumentRow(scope, name, parent, body))

    def document(self, scope: bytes, name: str) -> bytes | None:
        with self._lock:
            return self._documents.get(scope, name)

    def delete_document(self, scope: bytes, name: str) -> bool:
        """Each ancestor that is left without children goes too."""
        with self._lock:
            return self._documents.delete(scope, name)

    def close(self) -> None:
        with self._lock:
            self._database.close()
            if self._folder_lock is not None:
                self._folder_lock.release()

    def _insert(self, row: RecordRow) -> bool:
        own, aliases = packed(np.frombuffer(row.tokens, "<i4")), json.loads(row.aliases)
        return self._index.insert(
            row.id, row.scope, row.history, row.parent, row.shared, own, aliases, row.payload
        )

    def _shrink(self) -> None:
        if evicted := self._index.shrink_to(RECORDS_BOUND_BYTES):
            log.info(
                "evicted the %d least recently used records; "
                "those turns will be rendered from the client's copy",
                len(evicted),
            )
            self._database.delete_records(evicted)


def _lock_folder(path: Path) -> FolderLock | None:
    try:
        make_private_folder(path)
        return FolderLock(path)
    except BlockingIOError:
        raise StartupError(
            f"another Strata server is using {path}: "
            "give this one its own --cache-dir, or --cache-disk 0"
        ) from None
    except OSError as error:
        log.warning("records will last only as long as this process: %s", error)
        return None
