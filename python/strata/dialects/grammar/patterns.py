"""Tells, before a reply starts, whether a pattern would exhaust llguidance's lexer within it.

The lexer is a deterministic automaton whose states are built as the reply needs them. A pattern
such as `a.{20}$` has a state for each set of places where an `a` was seen, and the lexer gives up.
So the states are counted here, on a small alphabet and with each repetition shortened.
"""

import re
import warnings
from collections import deque
from functools import lru_cache, reduce
from typing import NamedTuple

_MAX_COUNT = 12
_MAX_PLACES = 4096
# Beyond a few for each place.
_MAX_STATES = 1500
_PIECE = re.compile(
    r"\\[pPxu]\{\w*\}|\\x\w\w|\\u\w{4}|\\.|\[(?:\\.|[^\]\\])*\]?"
    r"|\((?:\?[a-z]*:|\?P?<\w+>)?|\{\d+(?:,\d*)?\}\??|[*+?]\??|.",
    re.DOTALL,
)
_COUNT = re.compile(r"\{(\d+)(,?)(\d*)\}")
_SHORT_COUNTS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}
_ALPHABET = frozenset(map(chr, range(32, 127))) | {"\n", "é"}

# Python warns of classes that it may one day read otherwise, such as `[[a]`.
warnings.filterwarnings("ignore", category=FutureWarning, module=__name__)


class _Part(NamedTuple):
    """The places at which a part of a pattern may start and end, one bit for each."""

    first: int = 0
    last: int = 0
    may_be_empty: bool = True


@lru_cache(256)
def has_too_many_states(whole_match: str) -> bool:
    try:
        return _Places(whole_match).has_too_many_states()
    except (RecursionError, OverflowError):
        return True


class _Places:
    """Each character or class in a pattern is a place, and knows which places may follow it."""

    def __init__(self, pattern: str) -> None:
        self._pieces, self._at = [*_PIECE.findall(pattern), ")"], 0
        self._atoms: list[str] = []
        self._follows: list[int] = []
        self._start = self._alternatives().first

    def has_too_many_states(self) -> bool:
        places_of: dict[str, int] = {}
        for place, atom in enumerate(self._atoms):
            places_of[atom] = places_of.get(atom, 0) | 1 << place
        alphabet = _ALPHABET | {atom for atom in places_of if len(atom) == 1}
        takers = {
            sum(places for atom, places in places_of.items() if _takes(atom, char))
            for char in alphabet
        }
        seen, waiting = {self._start}, deque([self._start])
        while waiting and len(seen) <= _MAX_STATES + 4 * len(self._atoms):
            state = waiting.popleft()
            for places in {state & taker for taker in takers}:
                following = 0
                for place in _bits(places):
                    following |= self._follows[place]
                if following not in seen:
                    seen.add(following)
                    waiting.append(following)
        return bool(waiting)

    def _alternatives(self) -> _Part:
        """Up to the group's closing bracket, which is taken too."""
        options = [_Part()]
        while self._at < len(self._pieces) - 1 and self._pieces[self._at] != ")":
            if self._pieces[self._at] == "|":
                options.append(_Part())
                self._at += 1
            else:
                options[-1] = self._joined(options[-1], self._repeated())
        self._at = min(self._at + 1, len(self._pieces) - 1)
        return reduce(lambda a, b: _Part(a[0] | b[0], a[1] | b[1], a[2] or b[2]), options)

    def _repeated(self) -> _Part:
        start, copies = self._at, [self._atom()]
        end, piece = self._at, self._pieces[self._at]
        if not (count := _COUNT.match(_SHORT_COUNTS.get(piece[0], piece))):
            return copies[0]
        least, is_endless = min(int(count[1]), _MAX_COUNT), bool(count[2] and not count[3])
        while len(copies) < min(int(count[3] or count[1]), _MAX_COUNT):
            self._at = start
            copies.append(self._atom())
        self._at = end + 1
        if is_endless:
            self._joined(copies[-1], copies[-1])
        copies[least:] = [copy._replace(may_be_empty=True) for copy in copies[least:]]
        return reduce(self._joined, copies)

    def _atom(self) -> _Part:
        piece = self._pieces[self._at]
        self._at += 1
        if piece[0] == "(":
            return self._alternatives()
        if piece in ("^", "$"):
            return _Part()
        if len(self._atoms) == _MAX_PLACES:
            raise OverflowError
        place = 1 << len(self._atoms)
        self._atoms.append(piece)
        self._follows.append(0)
        return _Part(place, place, may_be_empty=False)

    def _joined(self, a: _Part, b: _Part) -> _Part:
        for place in _bits(a.last):
            self._follows[place] |= b.first
        first = a.first | b.first if a.may_be_empty else a.first
        last = a.last | b.last if b.may_be_empty else b.last
        return _Part(first, last, a.may_be_empty and b.may_be_empty)


def _bits(places: int) -> list[int]:
    found = []
    while places:
        found.append(place := places.bit_length() - 1)
        places ^= 1 << place
    return found


def _takes(atom: str, char: str) -> bool:
    try:
        return bool(re.fullmatch(atom, char, re.DOTALL))
    # Python lacks the classes of Unicode.
    except re.error:
        return char.isalnum()
