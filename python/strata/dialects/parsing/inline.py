"""Turns JSON, Python literals and Gemma's notation into JSON as they arrive.

Valid JSON passes through unchanged. What has only one possible meaning is mended: a raw line break
or an unknown escape in a string, single quotes, Python's constants, a trailing comma, a repeated
key, and a list or object inside a string where the schema allows no string.
"""

import json
import re

from strata.dialects.dialect import JSON, Inline
from strata.dialects.parsing.arguments import Arguments, Members, quote
from strata.dialects.parsing.scanner import MalformedError, Reading, Scanner, finish
from strata.dialects.parsing.strings import StringReader

MAX_DEPTH = 64
_WORD = re.compile(r"[\w.+-]*")
BARE_KEY = re.compile(r"[^:={}()\[\],\n<]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_CONSTANTS |= {spelling: spelling for spelling in _CONSTANTS.values()}
_NOT_JSON_SPACE = re.compile(r"[^ \t\r\n]")
_CONTAINERS = {"[": "array", "{": "object"}


def to_json(text: str, out: Arguments) -> str | None:
    """The JSON for the whole value at `out`'s path, or None if the text is not one."""
    scan = Scanner.of(text.strip())
    try:
        spelled = finish(out.captured(InlineReader(scan, JSON, out).value()))
    except MalformedError as error:
        if error.kind != "syntax":
            raise
        return None
    return None if scan.pending_chars else spelled


class InlineReader:
    def __init__(self, scan: Scanner, syntax: Inline, out: Arguments, ending: str = "") -> None:
        """`ending` is what follows the arguments."""
        self._scan = scan
        self._syntax = syntax
        self._out = out
        self._strings = StringReader(scan, syntax, out, ending)

    def arguments(self) -> Reading[None]:
        yield from self._scan.space()
        if (yield from self._scan.peek()) != self._syntax.open:
            raise MalformedError
        yield from self._container(self._syntax.close, self._syntax.assign, self._out.members)

    def value(self) -> Reading[None]:
        first = yield from self._scan.peek()
        if first == "{":
            yield from self._container("}", ":", {})
        elif first == "[":
            yield from self._container("]", None, {})
        elif mark := (yield from self._strings.mark()):
            yield from self._string(mark)
        elif not (yield from self._strings.unopened()):
            word = yield from self._scan.span(_WORD)
            if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
                raise MalformedError
            self._out.write(_CONSTANTS.get(word, word))

    def _string(self, mark: str) -> Reading[None]:
        scan, out = self._scan, self._out
        kind = _CONTAINERS.get((yield from scan.next_char(len(mark))))
        if kind is None or "string" in out.kinds or kind not in out.kinds:
            yield from self._strings.read(mark)
            return
        string = yield from out.captured(self._strings.read(mark))
        if spelled := to_json(json.loads(string), out):
            out.note("quoted_json")
        out.write(spelled or string)

    def _container(self, close: str, assign: str | None, members: Members) -> Reading[None]:
        """An object, or without `assign` a list."""
        scan, out = self._scan, self._out
        if len(out.path) >= MAX_DEPTH:
            raise MalformedError
        scan.take(1)
        out.write("{" if assign else "[")
        comma = ""
        while True:
            space = yield from self._space()
            if (yield from scan.peek()) == close:
                out.write(space)
                break
            if assign:
                key, spelling = yield from self._key(assign)
                yield from out.member(members, key, comma + space + spelling, self.value())
            else:
                out.write(comma + space)
                with out.inside(None):
                    yield from self.value()
            out.write((yield from self._space()))
            if (yield from scan.peek()) != close and (comma := scan.take(1)) != ",":
                raise MalformedError
        scan.take(1)
        out.write("}" if assign else "]")

    def _key(self, assign: str) -> Reading[tuple[str, str]]:
        """A key, and its JSON up to the value."""
        if mark := (yield from self._strings.mark()):
            spelling = yield from self._out.captured(self._strings.read(mark, is_key=True))
        else:
            spelling = quote((yield from self._scan.span(BARE_KEY)).strip())
        space = yield from self._space()
        if (yield from self._scan.peek()) != assign:
            raise MalformedError
        self._scan.take(1)
        return json.loads(spelling), f"{spelling}{space}:{(yield from self._space())}"

    def _space(self) -> Reading[str]:
        return _NOT_JSON_SPACE.sub("", (yield from self._scan.space()))
