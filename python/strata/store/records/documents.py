"""Named byte strings, such as stored responses, under a size bound."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from strata._core import Forest
from strata.store.records.database import DocumentRow, Key

log = logging.getLogger(__name__)

# Index entries and object headers, so that the bound also holds for many small documents.
_OVERHEAD_BYTES = 512


@dataclass(slots=True)
class _Held:
    key: int
    row: DocumentRow


class Documents:
    """The caller locks. `note` hears of each change, and whether it is a new document."""

    def __init__(self, note: Callable[[Key, bool], None], bound_bytes: int) -> None:
        self._note = note
        self._bound_bytes = bound_bytes
        self._order = Forest()
        self._by_name: dict[tuple[bytes, str], _Held] = {}
        self._by_key: dict[int, _Held] = {}

    def keys(self) -> list[tuple[bytes, str]]:
        return list(self._by_name)

    def row(self, key: tuple[bytes, str]) -> DocumentRow | None:
        held = self._by_name.get(key)
        return held.row if held else None

    def put(self, row: DocumentRow) -> None:
        held = self._by_name.get((row.scope, row.name))
        if held is None:
            self.hold(row)
            self._note((row.scope, row.name), True)
        else:
            self._order.touch(held.key)
            if held.row.body != row.body:
                # It keeps its first parent, which rules out cycles.
                held.row = held.row._replace(body=row.body)
                self._order.resize(held.key, len(row.body) + _OVERHEAD_BYTES)
                self._note((row.scope, row.name), False)
        self.shrink()

    def get(self, scope: bytes, name: str) -> bytes | None:
        held = self._by_name.get((scope, name))
        if held is None:
            return None
        self._order.touch(held.key)
        return held.row.body

    def delete(self, scope: bytes, name: str) -> bool:
        held = self._by_name.get((scope, name))
        found = held is not None
        while held is not None:
            self._remove(held)
            parent = self._by_name.get((scope, held.row.parent or ""))
            held = parent if parent and self._order.is_leaf(parent.key) else None
        return found

    def _remove(self, held: _Held) -> None:
        del self._by_name[held.row.scope, held.row.name], self._by_key[held.key]
        self._order.remove(held.key)
        self._note((held.row.scope, held.row.name), False)

    def hold(self, row: DocumentRow) -> None:
        """One that the database has."""
        parent = None if row.parent is None else self._by_name.get((row.scope, row.parent))
        key = self._order.insert(parent.key if parent else None, len(row.body) + _OVERHEAD_BYTES)
        self._by_key[key] = self._by_name[row.scope, row.name] = _Held(key, row)

    def shrink(self) -> None:
        evicted = 0
        while self._order.size_bytes() > self._bound_bytes:
            key = self._order.oldest_leaf()
            if key is None:
                break
            self._remove(self._by_key[key])
            evicted += 1
        if evicted:
            log.info("evicted the %d least recently used stored documents", evicted)
