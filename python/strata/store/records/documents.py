"""Named byte strings, such as stored responses, under a size bound."""

import logging
from collections.abc import Callable

from strata._core import Forest
from strata.store.records.database import DocumentRow, Key

log = logging.getLogger(__name__)

# Index entries and object headers, so that the bound also holds for many small documents.
_OVERHEAD_BYTES = 512


class Documents:
    """The caller locks. `note` hears of each change, and whether it is a new document."""

    def __init__(self, note: Callable[[Key, bool], None], bound_bytes: int) -> None:
        self._note = note
        self._bound_bytes = bound_bytes
        self._order = Forest()
        # By scope and name: each one's number in the order.
        self._numbers: dict[tuple[bytes, str], int] = {}
        self._rows: dict[int, DocumentRow] = {}

    def keys(self) -> list[tuple[bytes, str]]:
        return list(self._numbers)

    def row(self, key: tuple[bytes, str]) -> DocumentRow | None:
        return self._rows[self._numbers[key]] if key in self._numbers else None

    def put(self, row: DocumentRow) -> None:
        key = row.scope, row.name
        if (body := self.get(*key)) is None:
            self.hold(row)
            self._note(key, True)
        elif body != row.body:
            number = self._numbers[key]
            # It keeps its first parent, which rules out cycles.
            self._rows[number] = self._rows[number]._replace(body=row.body)
            self._order.resize(number, len(row.body) + _OVERHEAD_BYTES)
            self._note(key, False)
        self.shrink()

    def get(self, scope: bytes, name: str) -> bytes | None:
        if (number := self._numbers.get((scope, name))) is None:
            return None
        self._order.touch(number)
        return self._rows[number].body

    def delete(self, scope: bytes, name: str) -> bool:
        number = self._numbers.get((scope, name))
        found = number is not None
        while number is not None:
            parent = self._parent_of(self._remove(number))
            number = parent if parent is not None and self._order.is_leaf(parent) else None
        return found

    def _remove(self, number: int) -> DocumentRow:
        row = self._rows.pop(number)
        del self._numbers[row.scope, row.name]
        self._order.remove(number)
        self._note((row.scope, row.name), False)
        return row

    def _parent_of(self, row: DocumentRow) -> int | None:
        return None if row.parent is None else self._numbers.get((row.scope, row.parent))

    def hold(self, row: DocumentRow) -> None:
        """One that the database has."""
        number = self._order.insert(self._parent_of(row), len(row.body) + _OVERHEAD_BYTES)
        self._numbers[row.scope, row.name], self._rows[number] = number, row

    def shrink(self) -> None:
        evicted = 0
        while self._order.size_bytes() > self._bound_bytes:
            if (number := self._order.oldest_leaf()) is None:
                break
            self._remove(number)
            evicted += 1
        if evicted:
            log.info("evicted the %d least recently used stored documents", evicted)
