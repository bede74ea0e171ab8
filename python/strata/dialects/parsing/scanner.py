"""Reading text that is still arriving.

A reader is a generator that yields when it needs more text, so it reads like a parser of whole
text and cannot tell how the text was cut. No look-ahead is longer than a fixed bound, and going
back has a budget, which keeps the work linear.
"""

import re
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from functools import cache
from typing import NamedTuple, TypeVar

from strata.dialects.formats import words_of
from strata.events import BreakKind

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

_MAX_GAP_CHARS = 64
_MAX_SLOT_CHARS = 256
# Going back further than this counts against the budget.
_FREE_REWIND_CHARS = 64
_NOT_IN_NAMES = frozenset("<>[](){}\"'`,")
_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text is not what the syntax needs here."""

    def __init__(self, kind: BreakKind = "syntax") -> None:
        self.kind = kind


class Match(NamedTuple):
    length: int
    slots: dict[str, str]


def discard(text: str) -> None:
    pass


def stops_of(markers: Iterable[str]) -> tuple[str, ...]:
    """Markers for `until`, which must not depend on the cuts: so none starts with another."""
    words = set(filter(None, markers))
    return tuple(sorted(w for w in words if not any(w != v and w.startswith(v) for v in words)))


@cache
def _finder(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Finds a marker, or else the start of one at the end of the text."""
    starts = {marker[:n] for marker in markers for n in range(1, len(marker))}
    options = [*map(re.escape, markers), *(re.escape(start) + r"\Z" for start in sorted(starts))]
    return re.compile("|".join(options) or r"(?!)")


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._at = 0
        self._taken: list[str] = []
        self._taken_chars = self._furthest_chars = self._rewound_chars = 0
        # Where the model wrote a control token, and not just its spelling; from the text's start.
        self.controls: deque[range] = deque()
        self.ended = False
        # The text stops short: the model did not choose to end it.
        self.cut = False

    @classmethod
    def of(cls, whole_text: str) -> "Scanner":
        scan = cls()
        scan.feed(whole_text)
        scan.end()
        return scan

    def feed(self, text: str, *, is_control: bool = False) -> None:
        if is_control:
            start = self._taken_chars + self.pending_chars
            self.controls.append(range(start, start + len(text)))
        self._text = self._text[self._at :] + text
        self._at = 0

    def is_control(self, offset: int = 0) -> bool:
        """Whether a control token starts that far ahead."""
        return any(span.start == self._taken_chars + offset for span in self.controls)

    def split_at_controls(self, text: str) -> Iterator[tuple[str, bool]]:
        """The runs of the text that was taken last, each with whether it is a control token."""
        origin, at = self._taken_chars - len(text), 0
        while self.controls and (span := self.controls[0]).start < self._taken_chars:
            start, stop = max(span.start - origin, 0), max(span.stop - origin, 0)
            yield from ((text[at:start], False), (text[start:stop], True))
            at = stop
            if span.stop > self._taken_chars:
                break
            self.controls.popleft()
        yield text[at:], False

    def end(self, *, cut: bool = False) -> None:
        self.ended, self.cut = True, cut

    @property
    def pending_chars(self) -> int:
        return len(self._text) - self._at

    def pending(self, limit: int | None = None) -> str:
        """Text that has arrived and has not been taken."""
        return self._text[self._at : None if limit is None else self._at + limit]

    def take(self, length: int) -> str:
        taken = self._text[self._at : self._at + length]
        self._at += len(taken)
        self._taken.append(taken)
        self._taken_chars += len(taken)
        return taken

    def mark(self) -> int:
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def rewind(self, mark: int) -> bool:
        """Go back to a mark, unless so much was read again already that it would be quadratic."""
        text = self.since(mark)
        self._furthest_chars = max(self._furthest_chars, self._taken_chars)
        if len(text) > _FREE_REWIND_CHARS:
            if self._rewound_chars > 2 * self._furthest_chars:
                return False
            self._rewound_chars += len(text)
        self.put_back(mark)
        return True

    def wait_for_end(self) -> Reading[None]:
        """Hold everything until the text has ended, so that any amount can be looked ahead."""
        mark = self.mark()
        while not self.ended:
            self.take(self.pending_chars)
            yield
        self.put_back(mark)

    def put_back(self, mark: int) -> None:
        """Go back to a mark outside the budget. The caller must not pass over that text often."""
        text = self.since(mark)
        del self._taken[mark:]
        self._taken_chars -= len(text)
        if len(text) > self._at:
            self._text, self._at = text + self.pending(), len(text)
        self._at -= len(text)

    def peek(self, offset: int = 0, length: int = 1) -> Reading[str]:
        """Text ahead; shorter than `length` only at the end."""
        while self.pending_chars < offset + length and not self.ended:
            yield
        return self._text[self._at + offset : self._at + offset + length]

    def until(self, markers: tuple[str, ...], write: Write = discard) -> Reading[str]:
        """Pass on the text before the next marker. Returns that, untaken, or "" at the end."""
        search = _finder(markers).search
        while True:
            found = search(self._text, self._at)
            marker = found[0] if found and found[0] in markers else ""
            stop = found.start() if found and (marker or not self.ended) else len(self._text)
            if stop > self._at:
                write(self.take(stop - self._at))
            if marker or self.ended:
                return marker
            yield

    def span(self, characters: re.Pattern[str]) -> Reading[str]:
        """Take the longest run that a pattern of the form `[...]*` matches."""
        parts = []
        while True:
            found = characters.match(self._text, self._at)
            parts.append(self.take(len(found[0]) if found else 0))
            if self.pending_chars or self.ended:
                return "".join(parts)
            yield

    def space(self) -> Reading[str]:
        return self.span(_SPACE)

    def gap(self, offset: int = 0) -> Reading[int]:
        """The offset after any white space at `offset`."""
        limit = offset + _MAX_GAP_CHARS
        while offset < limit and (yield from self.peek(offset)).isspace():
            offset += 1
        return offset

    def next_char(self, offset: int = 0) -> Reading[str]:
        """The first after any white space at `offset`; empty at the end."""
        return (yield from self.peek((yield from self.gap(offset))))

    def has(self, text: str, offset: int = 0) -> Reading[bool]:
        """Whether exactly `text` lies ahead. Waits no longer than it takes to know."""
        while True:
            ahead = self._text[self._at + offset : self._at + offset + len(text)]
            if len(ahead) == len(text) or self.ended or not text.startswith(ahead):
                return ahead == text
            yield

    def sees(self, format: str, offset: int = 0) -> Reading[Match | None]:
        """Match a format ahead, taking nothing. An empty format matches nothing."""
        parts, slots = words_of(format), {}
        for i, (text, is_slot) in enumerate(parts):
            offset = yield from self.gap(offset)
            if is_slot:
                following = parts[i + 1].text if parts[i + 1 :] and not parts[i + 1].is_slot else ""
                value = yield from self._slot(text, following, offset)
                if value is None:
                    return None
                slots[text] = value
                offset += len(value)
            elif (yield from self.has(text, offset)):
                offset += len(text)
            else:
                return None
        return Match(offset, slots) if parts else None

    def sees_any(self, formats: Iterable[str], offset: int = 0) -> Reading[Match | None]:
        for format in formats:
            if found := (yield from self.sees(format, offset)):
                return found
        return None

    def skip(self, *formats: str) -> Reading[Match | None]:
        """Take the first of the formats that lies ahead."""
        if found := (yield from self.sees_any(formats)):
            self.take(found.length)
        return found

    def spells(self, words: Collection[str], offset: int = 0) -> Reading[bool]:
        """Whether one of many words lies ahead, after any white space."""
        offset, length = (yield from self.gap(offset)), 0
        while words and not any(len(word) == length for word in words):
            char = yield from self.peek(offset + length)
            words = [word for word in words if word[length] == char]
            length += 1
        return bool(words)

    def at_end(self, offset: int = 0) -> Reading[bool]:
        """Whether the model ends its turn here, apart from white space."""
        return not (yield from self.next_char(offset)) and not self.cut

    def ends_or_sees(self, formats: Iterable[str], offset: int = 0) -> Reading[bool]:
        return (yield from self.at_end(offset)) or bool((yield from self.sees_any(formats, offset)))

    def _slot(self, slot: str, following: str, offset: int) -> Reading[str | None]:
        """Fill a slot: `key` and `any` take the rest of a line at most, the others one word."""
        is_name = slot not in ("key", "any")
        for length in range(_MAX_SLOT_CHARS):
            char = yield from self.peek(offset + length)
            if (
                char in ("", "\n")
                or (is_name and (char.isspace() or char in _NOT_IN_NAMES))
                or (following and (yield from self.has(following, offset + length)))
            ):
                value = yield from self.peek(offset, length)
                return value if value or slot == "any" else None
        return None


def finish(reading: Reading[T]) -> T:
    """The result of a reader whose text has ended."""
    try:
        next(reading)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("a reader waited for text after the end")
