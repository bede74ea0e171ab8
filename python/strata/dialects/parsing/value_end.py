"""Where a tagged value ends, once it has run into something that looks like a tag.

The tags may be the value's own text, or the model may have left one out or doubled one. Only the
rest of the reply can tell, so this works on a scanner whose text has ended. In order:

1. A closing tag that no opening tag in the value accounts for, and that the call goes on from.
2. The first closing tag that the call goes on from, if no argument opens before it.
3. Where a required argument opens, or where the call ends: the closing tag was left out.

No text is ever taken off a value. A tag at its edge may be its own or a doubled one, so the call is
ambiguous, unless the value has that tag's partner.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Literal

from strata.dialects.dialect import Calls, Tagged
from strata.dialects.formats import MARKER, first_word, misspellings, words_of
from strata.dialects.parsing.arguments import Arguments
from strata.dialects.parsing.scanner import MalformedError, Match, Scanner, finish, stops_of
from strata.dialects.parsing.tags import ANY_CLOSING_TAG, call_ends, call_starts, markers_of
from strata.events import RepairKind

# How many tags to look through for a better end than one already found.
_MAX_FURTHER_TAGS = 512


@dataclass(frozen=True, slots=True)
class End:
    # Offsets in the text ahead: the value is `text[:stop]`, and the call goes on at `resume`.
    stop: int
    resume: int
    repair: RepairKind | None = None


@dataclass(frozen=True, slots=True)
class _Tag:
    role: Literal["open", "close", "start", "tail", "closer"]
    start: int
    stop: int
    key: str = ""
    is_misspelled: bool = False


@cache
def value_stops(calls: Calls, syntax: Tagged) -> tuple[str, ...]:
    """What interrupts the streaming of a value: any tag, with the white space that frames it."""
    stops = [*MARKER.findall(syntax.open + syntax.close), *_starts(calls, syntax)]
    for format in (syntax.open, calls.tail, calls.closer):
        texts_before = {syntax.frame, _text_before(format), syntax.frame + _text_before(format)}
        stops += [text_before + first_word(format) for text_before in texts_before if format]
    return stops_of([*stops, syntax.frame + first_word(syntax.close)])


@cache
def _starts(calls: Calls, syntax: Tagged) -> tuple[str, ...]:
    formats = (syntax.open, syntax.close, *call_ends(calls))
    inner = [word.text for word in words_of(syntax.open)[-1:] if MARKER.fullmatch(word.text)]
    return stops_of([*map(first_word, formats), *inner, *misspellings(syntax.close)])


def _text_before(format: str) -> str:
    return format[: len(format) - len(format.lstrip())]


class EndFinder:
    def __init__(self, scan: Scanner, calls: Calls, syntax: Tagged, out: Arguments) -> None:
        self._scan, self._calls, self._syntax, self._out = scan, calls, syntax, out
        self._text = scan.pending()

    def find(self, streamed: str) -> End:
        """`streamed` is the value so far."""
        before = streamed[-1:]
        opens: list[_Tag] = []
        closes: list[_Tag] = []
        exits: list[_Tag] = []
        first: tuple[_Tag, list[_Tag]] | None = None
        quoted_calls = further = 0
        is_in_another_call = False
        for tag in self._tags():
            further += first is not None
            if further > _MAX_FURTHER_TAGS:
                break
            if tag.role == "start":
                if exits and not self._is_spoken_of(tag, before):
                    break
                quoted_calls += 1
                is_in_another_call |= not first and self._follows_a_marker(tag)
            elif tag.role == "open":
                opens.append(tag)
            elif tag.role == "close":
                if self._goes_on(tag.stop):
                    # Its first marker is doubled, or is the value's last.
                    if self._syntax.close in self._text[tag.start + 1 : tag.stop]:
                        raise MalformedError("ambiguous")
                    if not opens:
                        return self._balanced(tag, closes, streamed)
                    if not first and self._runs_into_a_call(closes, opens[0], before):
                        raise MalformedError("ambiguous")
                    # The model gave the call up, and began it anew.
                    is_in_another_call |= bool(
                        not first and quoted_calls and opens[-1].key in self._out.declared
                    )
                    first = first or (tag, opens.copy())
                    if not quoted_calls and self._out.awaits(self._next_key(tag.stop)):
                        break
                if not tag.is_misspelled:
                    closes = closes if opens and opens.pop() else [*closes[-8:], tag]
            elif quoted_calls:
                quoted_calls -= tag.role == "tail"
            elif self._ends_the_call(tag):
                exits = [tag]
                break
            elif tag.role == "tail" and self._sees((self._calls.closer,), tag.stop):
                exits.append(tag)
        else:
            if self._scan.cut:
                raise MalformedError
        if first and is_in_another_call:
            raise MalformedError("ambiguous")
        if first:
            return self._unbalanced(*first, before)
        if len(exits) != 1:
            raise MalformedError
        return self._unclosed(next((o for o in opens if self._out.awaits(o.key)), exits[0]))

    def only_missing_key(self, offset: int) -> str | None:
        """The one key of the tool's that neither has come, nor comes after `offset`."""
        missing = set(filter(self._out.awaits, self._out.declared)) - self._later_keys(offset)
        return missing.pop() if len(missing) == 1 else None

    def _balanced(self, close: _Tag, closes: list[_Tag], streamed: str) -> End:
        """`closes` are the value's last closing tags that no argument's tag opened."""
        text, syntax, before = self._text, self._syntax, streamed[-1:]
        last = words_of(syntax.open)[-1].text
        marker = "".join(MARKER.findall(last)[-1:])
        if not before and marker not in ("", last) and text.startswith(marker):
            raise MalformedError("ambiguous")
        if closes and not self._has_partners(streamed + text[: close.start]):
            is_last = not text[closes[-1].stop : close.start].strip()
            if is_last and not self._is_spoken_of(closes[-1], before):
                raise MalformedError("ambiguous")
            is_early = not self._is_spoken_of(closes[0], before)
            if is_early and self.only_missing_key(close.stop) in self._out.required:
                # What follows the first closing tag is that argument, without its opening tag.
                return End(self._unframed(closes[0].start), closes[0].stop)
        repair: RepairKind | None = "missing_tag" if close.is_misspelled else None
        return End(self._unframed(close.start), close.stop, repair)

    def _has_partners(self, value: str) -> bool:
        """Whether its closing tags close elements of its own, such as `<parameter name="x">`."""
        partner, close = self._syntax.partner, self._syntax.close
        opened = re.findall(re.escape(partner) + r"[\s>=]", value) if partner else []
        return len(opened) >= value.count(close)

    def _unbalanced(self, close: _Tag, opens: list[_Tag], before: str) -> End:
        out, text, tag = self._out, self._text, opens[0]
        is_first = not before and not text[: tag.start].strip()
        if is_first and tag.key in ("", out.path[0]) and text[tag.stop] != " ":
            raise MalformedError("ambiguous")
        later = self._later_keys(close.stop)
        for tag in opens:
            if not out.awaits(tag.key) or tag.key in later:
                continue
            if tag.key in out.required or not self._is_spoken_of(tag, before):
                return self._unclosed(tag)
        return End(self._unframed(close.start), close.stop)

    def _unclosed(self, tag: _Tag) -> End:
        """An optional argument may as well be part of this one's text."""
        if tag.role == "open" and tag.key not in self._out.required:
            raise MalformedError("ambiguous")
        formats = {"open": self._syntax.open, "tail": self._calls.tail}
        text_before = _text_before(formats.get(tag.role, self._calls.closer))
        stop = len(self._text[: tag.start].removesuffix(text_before))
        return End(self._unframed(stop), tag.start, "missing_tag")

    def _unframed(self, stop: int) -> int:
        return stop - len(self._syntax.frame) * self._text.endswith(self._syntax.frame, 0, stop)

    def _tags(self, offset: int = 0) -> Iterator[_Tag]:
        search = re.compile("|".join(map(re.escape, _starts(self._calls, self._syntax)))).search
        while found := search(self._text, offset):
            tag = self._tag_at(found.start())
            offset = tag.stop if tag else found.start() + 1
            if tag:
                yield tag

    def _tag_at(self, at: int) -> _Tag | None:
        calls, syntax = self._calls, self._syntax
        found = self._sees((syntax.close,), at)
        if found and (self._goes_on(found.length) or not self._misspelled_close(at)):
            return _Tag("close", at, found.length)
        if found := self._misspelled_close(at):
            return _Tag("close", at, found.length, is_misspelled=True)
        if (found := self._sees((syntax.open,), at)) and "<" not in found.slots["key"]:
            return _Tag("open", at, found.length, found.slots["key"].strip())
        last = words_of(syntax.open)[-1].text
        if MARKER.fullmatch(last) and (found := self._sees((last,), at)):
            return _Tag("open", at, found.length)
        if found := self._sees(call_starts(calls), at):
            return _Tag("start", at, found.length)
        if found := self._sees((calls.tail,), at):
            return _Tag("tail", at, found.length)
        found = self._sees((calls.closer,), at)
        return _Tag("closer", at, found.length) if found else None

    def _misspelled_close(self, at: int) -> Match | None:
        matches = (self._sees((format,), at) for format in misspellings(self._syntax.close))
        return next((found for found in matches if found and self._goes_on(found.length)), None)

    def _goes_on(self, offset: int) -> bool:
        """Whether another argument or the call's end follows, beyond any stray closing tags."""
        follows = (self._syntax.open, *call_ends(self._calls))
        for _ in range(8):
            if finish(self._scan.ends_or_sees(follows, offset)):
                return True
            stray = self._sees((ANY_CLOSING_TAG,), offset)
            if stray is None or self._sees((self._syntax.close,), offset):
                break
            offset = stray.length
        return self._out.awaits(self._next_key(offset))

    def _next_key(self, offset: int) -> str:
        formats = (self._syntax.open, *misspellings(self._syntax.open))
        keys = (m.slots["key"].strip() for f in formats if (m := self._sees((f,), offset)))
        return next((key for key in keys if key in self._out.declared), "")

    def _later_keys(self, offset: int) -> set[str]:
        keys = set()
        for tag in islice(self._tags(offset), _MAX_FURTHER_TAGS):
            if tag.role in ("tail", "closer") and self._ends_the_call(tag):
                break
            keys.add(tag.key)
        return keys

    def _is_spoken_of(self, tag: _Tag, before: str) -> bool:
        """Whether a tag is not where the syntax would put it: on a new line, or after no space."""
        text_before = self._text[tag.start - 1] if tag.start else before
        is_framed = self._syntax.frame if tag.role == "close" else _text_before(self._syntax.open)
        return text_before != "\n" if is_framed and tag.role != "start" else text_before == " "

    def _follows_a_marker(self, tag: _Tag) -> bool:
        return self._text.endswith(tuple(MARKER.findall(self._syntax.close)), 0, tag.start)

    def _runs_into_a_call(self, closes: list[_Tag], tag: _Tag, before: str) -> bool:
        """Whether a closing tag, other markers and an opening tag are the seam of two calls."""
        if not (closes and tag.key):
            return False
        close = closes[-1]
        is_seam = not (self._is_spoken_of(close, before) or self._is_spoken_of(tag, before))
        between = self._text[close.stop : tag.start]
        return is_seam and any(marker in between for marker in markers_of(self._calls))

    def _ends_the_call(self, tag: _Tag) -> bool:
        """Whether the turn ends after this tail or closer, or another call follows."""
        closer = self._sees((self._calls.closer,), tag.stop)
        offset = closer.length if closer else tag.stop
        return finish(self._scan.ends_or_sees(call_starts(self._calls), offset))

    def _sees(self, formats: tuple[str, ...], offset: int) -> Match | None:
        return finish(self._scan.sees_any(formats, offset))
