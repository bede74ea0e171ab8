"""How an image is carried: as a mark in a message's text, and as stand-in ids among the tokens.

A mark is a random prefix, which no client can spell, and the image's digest. Both are digits,
which survive any template.

The encoder cuts an image into slices, each of some cells. A slice's ids are negative:

    | key | key | its number | key ... | end |

The key comes from the image's bytes and the projector, so the trie, the records and the state files
tell images apart without knowing of them. The last id gives the positions that the slice takes up,
which with M-RoPE are fewer than its cells.
"""

import re
import secrets
from bisect import bisect_left, bisect_right
from hashlib import blake2b
from typing import Protocol

import numpy as np
from xxhash import xxh3_128_intdigest

from strata.tokens import Tokens

_PREFIX = str(10**23 + secrets.randbelow(9 * 10**23))
MARK = re.compile(_PREFIX + r"(\d{39})")
# A noncharacter.
_STORED = "\ufdd0"

LEAST_CELLS = 4
# An id below this one is inside a slice, and any other negative one ends it.
_INSIDE = -(2**20)

ImageKey = tuple[int, int]


class ImageSource(Protocol):
    """A request's images, as the code that does not import llama.cpp sees them."""

    @property
    def fingerprint(self) -> bytes:
        """Of the projector and its settings, which decide an image's ids."""

    def ids(self, digest: str) -> Tokens:
        """What stands for an image in the prompt."""


def digest_of(base64_text: str) -> str:
    """It is compared only within a scope, and all images are hashed again in every round."""
    return f"{xxh3_128_intdigest(base64_text.encode()):039}"


def mark_of(digest: str) -> str:
    return _PREFIX + digest


def hashable(text: str, projector: bytes) -> bytes:
    """The same in every process, and never that of a text without images: 0xFF is no UTF-8."""
    data = text.encode()
    return data.replace(_PREFIX.encode(), b"\xff" + projector) if projector else data


def storable(text: str) -> str:
    """That character is doubled where it is the text's own."""
    return text.replace(_STORED, 2 * _STORED).replace(_PREFIX, _STORED)


def from_storable(text: str) -> str:
    return re.sub(f"{_STORED}({_STORED})?", lambda found: found[1] or _PREFIX, text)


def key_of(digest: str, projector: bytes) -> ImageKey:
    words = np.frombuffer(blake2b(digest.encode() + projector, digest_size=8).digest(), "<u4")
    first, second = (_INSIDE - 1 - word % (2**31 + _INSIDE) for word in words.tolist())
    return first, second


def slice_ids(key: ImageKey, number: int, cells: int, positions: int) -> Tokens:
    ids = np.full(cells, key[0], np.int32)
    ids[1], ids[2], ids[-1] = key[1], _INSIDE - 1 - number, -2 - positions
    return ids


def slice_named_by(ids: Tokens) -> tuple[ImageKey, int]:
    first, second, number = ids[:3].tolist()
    return (first, second), _INSIDE - 1 - number


def starts_of(image: Tokens, tokens: Tokens) -> list[int]:
    """Where an image's ids, with the markers around them, are among the tokens."""
    first = int((image < 0).argmax())
    if image[first] >= 0:
        return []
    is_its = (tokens[:-1] == image[first + 1]) & (tokens[1:] == image[first + 2])
    return [int(index) - 1 - first for index in np.flatnonzero(is_its)]


def ends_a_slice(token: int) -> bool:
    return _INSIDE <= token < 0


class Slices:
    """Where the images are among some tokens. State is cut only at their edges."""

    def __init__(self, tokens: Tokens) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._shifts = [0]
        if not len(cells := np.flatnonzero(tokens < 0)):
            return
        is_end = tokens[cells] >= _INSIDE
        self._starts = cells[np.insert(is_end, 0, True)[:-1]].tolist()
        self._ends = (cells[is_end] + 1).tolist()
        saved = np.subtract(self._ends, self._starts[: len(self._ends)]) + 2 + tokens[cells[is_end]]
        self._shifts = [0, *map(int, saved.cumsum())]
        # The tokens may stop short of a slice's end.
        self._ends += [len(tokens) + 1] * (len(self._starts) - len(self._ends))

    def position_of(self, index: int) -> int:
        """llama.cpp's position for the token at this edge, or anywhere in text."""
        return index - self._shifts[bisect_right(self._ends, index)]

    def at(self, index: int) -> range | None:
        """The slice that has this token."""
        number = bisect_right(self._starts, index) - 1
        if number >= 0 and index < self._ends[number]:
            return range(self._starts[number], self._ends[number])
        return None

    def edge_before(self, index: int) -> int:
        """`index`, unless that is inside a slice."""
        return cells.start if (cells := self.at(index)) else index

    def text_end(self, index: int, end: int) -> int:
        """How far text goes from `index`, up to `end`."""
        number = bisect_left(self._starts, index)
        return min([end, *self._starts[number : number + 1]])
