"""Handing out the state of one position piece by piece, with its files read just ahead."""

import logging
import threading
from collections import deque
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass

from strata.store.state.blobs import Blobs
from strata.store.state.file import DamagedFileError
from strata.store.state.ram_limit import RamLimit
from strata.store.state.types import Body, Segment

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Part:
    item: int
    # None for the checkpoint.
    span: range | None
    size_bytes: int


class Restore:
    """The segments in order, and then any checkpoint. Made with the store's lock held.

    Beyond the RAM budget it holds the piece that it gave last, and one piece's worth to come.
    """

    def __init__(
        self,
        items: dict[int, range | None],
        blobs: Blobs,
        ram_limit: RamLimit,
        lock: threading.Condition,
        reader: Executor,
    ) -> None:
        self._items, self._blobs, self._ram_limit = items, blobs, ram_limit
        self._lock, self._reader = lock, reader
        self._later = deque(
            _Part(item, span, blobs.entries[item].size_bytes) for item, span in items.items()
        )
        self._fits_in_ram = sum(part.size_bytes for part in self._later) <= ram_limit.ram_bytes
        self._next: deque[tuple[_Part, Body | Future[Body]]] = deque()
        self._next_bytes = 0

    @property
    def is_done(self) -> bool:
        return not (self._next or self._later)

    def take(self, wait_seconds: float | None) -> Segment | Body | None:
        """The next piece, or None if the disk has not given it in that time.

        Raises OSError or MemoryError. A file that is damaged or missing is then dropped.
        """
        if not self._next:
            self._fetch()
        part, body = self._next[0]
        if isinstance(body, Future):
            if not wait([body], wait_seconds).done:
                return None
            body = self._body_of(part, body)
        self._next.popleft()
        self._next_bytes -= part.size_bytes
        self._fetch()
        return Segment(part.span.start, part.span.stop, body.blob) if part.span else body

    def _fetch(self) -> None:
        with self._lock:
            while self._later and self._has_room_for(self._later[0]):
                part = self._later.popleft()
                self._next.append((part, self._source_of(part)))
                self._next_bytes += part.size_bytes

    def _has_room_for(self, part: _Part) -> bool:
        return not self._next or self._next_bytes + part.size_bytes <= self._ram_limit.piece_bytes

    def _source_of(self, part: _Part) -> Body | Future[Body]:
        entry, folder = self._blobs.entries.get(part.item), self._blobs.folder
        if entry and entry.body:
            return entry.body
        if entry is None or folder is None:
            raise FileNotFoundError("it was evicted meanwhile")
        return self._reader.submit(folder.read, entry.name, self._is_mapped(part))

    def _is_mapped(self, part: _Part) -> bool:
        """llama.cpp takes a checkpoint or a whole snapshot only in one go, however large."""
        return part.size_bytes > 2 * self._ram_limit.piece_bytes

    def _body_of(self, part: _Part, read: Future[Body]) -> Body:
        with self._lock:
            try:
                body = read.result()
            except (DamagedFileError, FileNotFoundError) as error:
                if entry := self._blobs.entries.get(part.item):
                    log.warning("dropped the state file %s: %s", entry.name.hex(), error)
                self._blobs.drop(part.item)
                raise
            if self._fits_in_ram and not self._is_mapped(part):
                self._ram_limit.promote(part.item, body, self._items)
            return body
