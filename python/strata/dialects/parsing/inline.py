"""Turns JSON, Python literals and Gemma's notation into JSON as they arrive.

Valid JSON passes through unchanged. What has only one possible meaning is mended: a raw line break
or an unknown escape in a string, single quotes, Python's constants, a trailing comma.
"""

import json
import re
import sys

from strata.dialects.dialect import JSON, PYTHON, Inline
from strata.dialects.parsing.scanner import MalformedError, Reading, Scanner, Write, finish

_MAX_DEPTH = 64
_WORD = re.compile(r"[\w.+-]*")
BARE_KEY = re.compile(r"[^:={}()\[\],\n]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_HEX = re.compile(r"[0-9a-fA-F]+")
_LOW_SURROGATE = re.compile(r"\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CONSTANTS |= {spelling: spelling for spelling in _CONSTANTS.values()}
_NOT_JSON_SPACE = re.compile(r"[^ \t\r\n]")
# What tells a Python argument's closing quote from one that its template left unescaped.
_AFTER_PYTHON_STRING = (", {name}=", ', "{key}"=', ") ]", ") , {name}(", ", )")

quote = json.JSONEncoder(ensure_ascii=False).encode


def escape(text: str) -> str:
    """Text as it stands inside a JSON string."""
    return quote(text)[1:-1]


def to_json(text: str) -> str | None:
    """The JSON for a whole value, or None if the text is not one."""
    scan, parts = Scanner(), list[str]()
    scan.feed(text.strip())
    scan.end()
    try:
        finish(InlineReader(scan, JSON, parts.append).value())
    except MalformedError:
        return None
    return None if scan.pending_chars else "".join(parts)


class InlineReader:
    def __init__(self, scan: Scanner, syntax: Inline, write: Write) -> None:
        self._scan = scan
        self._syntax = syntax
        self._write = write

    def arguments(self) -> Reading[None]:
        yield from self._scan.space()
        if (yield from self._scan.peek()) != self._syntax.open:
            raise MalformedError
        yield from self._container(self._syntax.close, self._syntax.assign, 1)

    def value(self, depth: int = 0) -> Reading[None]:
        first = yield from self._scan.peek()
        if first == "{":
            yield from self._container("}", ":", depth + 1)
        elif first == "[":
            yield from self._container("]", None, depth + 1)
        elif not (yield from self._string(is_argument=depth == 1)):
            word = yield from self._scan.span(_WORD)
            if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
                raise MalformedError
            self._write(_CONSTANTS.get(word, word))

    def _container(self, close: str, assign: str | None, depth: int) -> Reading[None]:
        """An object, or without `assign` a list."""
        if depth > _MAX_DEPTH:
            raise MalformedError
        scan = self._scan
        scan.take(1)
        self._write("{" if assign else "[")
        comma = ""
        while True:
            space = yield from self._space()
            if (yield from scan.peek()) == close:
                self._write(space)
                break
            self._write(comma + space)
            if assign:
                yield from self._key(assign)
            yield from self.value(depth)
            self._write((yield from self._space()))
            if (yield from scan.peek()) == close:
                break
            if (comma := scan.take(1)) != ",":
                raise MalformedError
        scan.take(1)
        self._write("}" if assign else "]")

    def _key(self, assign: str) -> Reading[None]:
        if not (yield from self._string(is_argument=False)):
            self._write(quote((yield from self._scan.span(BARE_KEY)).strip()))
        self._write((yield from self._space()))
        if (yield from self._scan.peek()) != assign:
            raise MalformedError
        self._scan.take(1)
        self._write(":")
        self._write((yield from self._space()))

    def _space(self) -> Reading[str]:
        return _NOT_JSON_SPACE.sub("", (yield from self._scan.space()))

    def _string(self, *, is_argument: bool) -> Reading[bool]:
        """Read a string if one lies ahead."""
        scan, raw_quote = self._scan, self._syntax.raw_quote
        mark = yield from scan.peek()
        followers: tuple[str, ...] = ()
        if raw_quote and (yield from scan.has(raw_quote)):
            mark, followers = raw_quote, (",", "}", "]", ":")
        elif mark not in ('"', "'"):
            return False
        elif mark == "'" and is_argument and self._syntax == PYTHON:
            followers = _AFTER_PYTHON_STRING
        scan.take(len(mark))
        self._write('"')
        stops = (mark,) if mark == raw_quote else (mark, "\\")
        while stop := (yield from scan.until(stops, lambda text: self._write(escape(text)))):
            scan.take(len(stop))
            if stop == "\\":
                self._write((yield from self._escape()))
            elif not followers or (yield from self._followed_by(followers)):
                self._write('"')
                return True
            else:
                self._write(escape(stop))
        raise MalformedError

    def _followed_by(self, formats: tuple[str, ...]) -> Reading[bool]:
        for format in formats:
            if (yield from self._scan.sees(format)):
                return True
        last = yield from self._scan.sees(self._syntax.close)
        return last is not None and (yield from self._scan.at_end(last.length))

    def _escape(self) -> Reading[str]:
        """The JSON for what follows a backslash."""
        scan = self._scan
        letter = yield from scan.peek()
        if not letter:
            raise MalformedError
        if letter in '"\\/bfnrt':
            return "\\" + scan.take(1)
        if letter == "'":
            return scan.take(1)
        count = _HEX_DIGITS.get(letter, 0)
        digits = yield from scan.peek(1, count)
        if len(digits) < count or not _HEX.fullmatch(digits) or int(digits, 16) > sys.maxunicode:
            return "\\\\"
        code, spelling = int(digits, 16), "\\" + scan.take(1 + count)
        if not 0xD800 <= code <= 0xDFFF:
            return spelling if letter == "u" else escape(chr(code))
        if letter == "u" and code < 0xDC00 and _LOW_SURROGATE.match((yield from scan.peek(0, 6))):
            return spelling + scan.take(6)
        # Strict JSON decoders refuse half of a pair.
        return "\ufffd"
