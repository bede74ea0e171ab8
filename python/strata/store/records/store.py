"""Frontier records and documents: indexed in RAM, and journalled to SQLite."""

import json
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from strata._core import Record, RecordIndex
from strata.errors import StartupError
from strata.settings import MIB, Settings
from strata.store.folders import FolderLock, lock_cache_folder
from strata.store.records.database import DocumentRow, Key, RecordRow
from strata.store.records.documents import Documents
from strata.store.records.journal import Journal
from strata.tokens import Tokens, packed

log = logging.getLogger(__name__)

RECORDS_BOUND_BYTES = 256 * MIB
DOCUMENTS_BOUND_BYTES = 128 * MIB
RETRY_SECONDS = 1.0
_PROBE = "/probe"


class RecordStore:
    """Thread-safe. It holds the cache folder's lock, so that one server has the folder."""

    def __init__(self, settings: Settings, folder: FolderLock | None = None) -> None:
        """`folder` is the cache folder's lock, if that has been taken already."""
        # Readers take only the second, so that they do not wait for a scrub.
        self._writing, self._lock = threading.Lock(), threading.Lock()
        self._index = RecordIndex()
        self._documents = Documents(self._note, DOCUMENTS_BOUND_BYTES)
        self._journal: Journal | None = None
        self._retry: threading.Timer | None = None
        if not settings.cache_disk_mib:
            return
        if not (folder := folder or lock_cache_folder(settings.cache_dir)):
            log.warning(
                "cannot make %s: records will last only as long as this process", settings.cache_dir
            )
            return
        self._journal = Journal(folder, self._row_of, self._keys)
        try:
            self._load(self._journal)
        except StartupError:
            self.close()
            raise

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
        with self._changing():
            shared = 0 if parent is None else self._index.shared_with(parent, tokens)
            own = tokens[shared:].astype("<i4").tobytes()
            names = json.dumps(list(aliases))
            row = RecordRow(id, scope, history, parent, shared, own, names, payload)
            if self._insert(row):
                self._note(id, True)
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

    def tokens(self, id: str, start: int = 0) -> Tokens | None:
        """The record's sequence from `start` on. It counts as a use of it and its ancestors."""
        with self._lock:
            return self._index.tokens(id, start)

    def any_payload_has(self, scope: bytes, data: bytes) -> bool:
        """It looks at the newest first, and stops at the first that has."""
        with self._lock:
            ids = self._index.ids()
        records = (self.named(scope, id) for id in reversed(ids))
        return any(data in record.payload for record in records if record)

    def children(self, id: str) -> int:
        with self._lock:
            return self._index.children(id)

    def shared_with_others(self, id: str) -> int:
        """How many of the record's leading tokens another of its scope has too."""
        # This and a scrub must not have the index at once.
        with self._writing, self._lock:
            return self._index.shared_with_others(id)

    def has_path(self, scope: bytes, tokens: Tokens, *, without: str) -> bool:
        """Whether a record of the scope begins with `tokens`, apart from the one of that id."""
        tokens, index = packed(tokens), self._index
        with self._writing, self._lock:
            if index.shared_with(without, tokens) == len(tokens):
                return index.shared_with_others(without) >= len(tokens)
            # The index compares only records with each other.
            index.insert(_PROBE, scope, b"", None, 0, tokens, [], b"")
            try:
                return index.shared_with_others(_PROBE) == len(tokens)
            finally:
                index.remove(_PROBE)

    def remove(self, id: str) -> bool:
        """False if there is no such record, or it has children."""
        with self._changing():
            if is_removed := self._index.remove(id):
                self._note(id, False)
            return is_removed

    def put_document(self, scope: bytes, name: str, body: bytes, parent: str | None = None) -> None:
        """Add a document, or replace its body. A parent is not evicted before its children."""
        with self._changing():
            self._documents.put(DocumentRow(scope, name, parent, body))

    def document(self, scope: bytes, name: str) -> bytes | None:
        with self._lock:
            return self._documents.get(scope, name)

    def delete_document(self, scope: bytes, name: str) -> bool:
        """Each ancestor that is left without children goes too."""
        with self._changing():
            return self._documents.delete(scope, name)

    def document_names(self, prefix: str) -> list[tuple[bytes, str]]:
        """Those that start so, each after its scope."""
        with self._lock:
            keys = self._documents.keys()
        return [key for key in keys if key[1].startswith(prefix)]

    def scrub(self) -> None:
        """Leave nothing on the disk of what was deleted. It writes the whole database anew."""
        with self._writing:
            if self._journal:
                self._journal.needs_scrub = True
                self._journal.scrub()
                self._retry_if_behind()

    def close(self) -> None:
        with self._writing, self._lock:
            if self._retry:
                self._retry.cancel()
            if self._journal:
                self._journal.close()
            self._journal = None

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """What changes inside is written at the end. What cannot be is tried again later."""
        with self._writing, self._lock:
            yield
            if self._journal:
                self._journal.flush()
                self._retry_if_behind()

    def _retry_if_behind(self) -> None:
        if self._journal and self._journal.is_behind and not self._retry:
            self._retry = threading.Timer(RETRY_SECONDS, self._try_again)
            self._retry.daemon = True
            self._retry.start()

    def _try_again(self) -> None:
        with self._changing():
            self._retry = None
        with self._writing:
            if self._journal and time.monotonic() >= self._journal.scrub_again_at:
                self._journal.scrub()

    def _load(self, journal: Journal) -> None:
        orphans = []
        with self._changing():
            for row in journal.rows():
                if isinstance(row, DocumentRow):
                    self._documents.hold(row)
                elif not self._insert(row):
                    orphans.append(row.id)
                    self._note(row.id, False)
            if orphans:
                log.warning("dropped %d records whose earlier turns are lost", len(orphans))
            self._shrink()
            self._documents.shrink()

    def _note(self, key: Key, is_new: bool) -> None:
        if self._journal:
            self._journal.note(key, is_new)

    def _keys(self) -> list[Key]:
        return [*self._index.ids(), *self._documents.keys()]

    def _row_of(self, key: Key) -> RecordRow | DocumentRow | None:
        if not isinstance(key, str):
            return self._documents.row(key)
        if (found := self._index.export(key)) is None:
            return None
        scope, history, parent, shared, own, aliases, payload = found
        tokens = own.astype("<i4").tobytes()
        return RecordRow(key, scope, history, parent, shared, tokens, json.dumps(aliases), payload)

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
            for id in evicted:
                self._note(id, False)
