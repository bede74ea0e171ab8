"""A mirror of which cells of llama.cpp's cache are in use, which its API does not tell."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Cells = NDArray[np.intp]


class CellMap:
    """Hands out the lowest free cells first, as llama.cpp does."""

    def __init__(self, size: int) -> None:
        self._bytes = bytearray(size)
        self._owners = np.frombuffer(self._bytes, np.uint8)
        # Every cell below this one is in use.
        self._head = 0
        self.used = 0
        # One past the highest cell in use. Attention works through all of these for each token.
        self.span = 0

    def allocate_one(self) -> int:
        """`allocate` without arrays, for every token of a reply."""
        cell = self._bytes.index(0, self._head)
        self._bytes[cell] = 1
        self.used += 1
        self._head = cell + 1
        self.span = max(self.span, self._head)
        return cell

    def allocate(self, count: int) -> Cells:
        if self.used == self.span:
            cells = np.arange(self.span, self.span + count)
        else:
            free = self._owners[self._head : self.span + count] == 0
            cells = self._head + np.flatnonzero(free)[:count]
        if count:
            self._owners[cells] = 1
            self.used += count
            self._head = int(cells[-1]) + 1
            self.span = max(self.span, self._head)
        return cells

    def share(self, cells: Cells) -> None:
        self._owners[cells] += 1

    def release(self, cells: Cells) -> None:
        self._owners[cells] -= 1
        freed = cells[self._owners[cells] == 0]
        if len(freed):
            self.used -= len(freed)
            self._head = min(self._head, int(freed.min()))
            self.span = int(np.flatnonzero(self._owners[: self.span])[-1]) + 1 if self.used else 0

    def count_distinct(self, groups: Iterable[Cells]) -> int:
        seen = np.zeros(self.span, np.bool_)
        for cells in groups:
            seen[cells] = True
        return int(np.count_nonzero(seen))
