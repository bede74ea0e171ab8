"""Reading text that is still arriving.

A reader is a generator that yields when it needs more text, so it reads like a parser of whole
text and cannot tell how the text was cut. No look-ahead is longer than a fixed bound and nothing is
read twice, which keeps the work linear.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]

_MAX_GAP_CHARS = 64
_MAX_SLOT_CHARS = 256
_SLOT = re.compile(r"\{(name|id|index|key|string|channel|any)\}")
_NOT_IN_NAMES = frozenset("<>[](){}\"'`,")
_SPACE = re.compile(r"\s*")


class MalformedError(Exception):
    """The text is not what the syntax needs here."""


class Match(NamedTuple):
    length: int
    slots: dict[str, str]


class Part(NamedTuple):
    """One step of a format: a word to find, or a slot to fill."""

    text: str
    is_slot: bool


def split_format(format: str) -> list[Part]:
    return [Part(text, bool(i % 2)) for i, text in enumerate(_SLOT.split(format)) if text]


@cache
def _words(format: str) -> tuple[Part, ...]:
    return tuple(
        Part(word, part.is_slot)
        for part in split_format(format)
        for word in part.text.replace("><", "> <").split()
    )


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
        self._recorded: list[str] | None = None
        self.ended = False
        # The text stops short: the model did not choose to end it.
        self.cut = False

    def feed(self, text: str) -> None:
        self._text = self._text[self._at :] + text
        self._at = 0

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
        if self._recorded is not None:
            self._recorded.append(taken)
        return taken

    def record(self) -> None:
        """Keep what is taken from here on, in case it has to be given back."""
        self._recorded = []

    def recorded(self) -> str:
        text, self._recorded = "".join(self._recorded or ()), None
        return text

    def peek(self, offset: int = 0, length: int = 1) -> Reading[str]:
        """Text ahead; shorter than `length` only at the end."""
        while self.pending_chars < offset + length and not self.ended:
            yield
        return self._text[self._at + offset : self._at + offset + length]

    def until(self, markers: tuple[str, ...], write: Write) -> Reading[str]:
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

    def has(self, text: str, offset: int = 0) -> Reading[bool]:
        """Whether exactly `text` lies ahead. Waits no longer than it takes to know."""
        while True:
            ahead = self._text[self._at + offset : self._at + offset + len(text)]
            if len(ahead) == len(text) or self.ended or not text.startswith(ahead):
                return ahead == text
            yield

    def sees(self, format: str, offset: int = 0) -> Reading[Match | None]:
        """Match a format ahead, taking nothing. An empty format matches nothing."""
        parts, slots = _words(format), {}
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

    def skip(self, *formats: str) -> Reading[Match | None]:
        """Take the first of the formats that lies ahead."""
        for format in formats:
            if found := (yield from self.sees(format)):
                self.take(found.length)
                return found
        return None

    def at_end(self, offset: int = 0) -> Reading[bool]:
        """Whether the model ends its turn here, apart from white space."""
        offset = yield from self.gap(offset)
        return not (yield from self.peek(offset)) and not self.cut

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
