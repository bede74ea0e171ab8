"""Reads the strings of inline arguments: in quotes, or between Gemma's markers."""

import re
import sys

from strata.dialects.dialect import PYTHON, Inline
from strata.dialects.parsing.arguments import Arguments, escape, quote
from strata.dialects.parsing.scanner import MalformedError, Reading, Scanner, stops_of

_HEX = re.compile(r"[0-9a-fA-F]+")
_LOW_SURROGATE = re.compile(r"\\u[dD][c-fC-F][0-9a-fA-F]{2}")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
# What tells a Python argument's closing quote from one that its template left unescaped.
_AFTER_PYTHON_STRING = (", {name}=", ', "{key}"=', ") ]", ") , {name}(", ", )")
_PYTHON_LITERAL = re.compile(r"""([^'\\\n]|\\['"\\abfnrtvxuU0-7\n])*+'""")
_AFTER_RAW_STRING = (",", "}", "]", ":")
_NEXT_KEY = re.compile(r",\s*([^\s:,]+)\s*:")


class StringReader:
    def __init__(self, scan: Scanner, syntax: Inline, out: Arguments, ending: str) -> None:
        self._scan = scan
        self._syntax = syntax
        self._out = out
        self._ending = ending

    def mark(self) -> Reading[str]:
        """The quote that opens a string ahead, if any."""
        raw_quote = self._syntax.raw_quote
        if raw_quote and (yield from self._scan.has(raw_quote)):
            return raw_quote
        first = yield from self._scan.peek()
        return first if first in ('"', "'") else ""

    def read(self, mark: str, *, is_key: bool = False) -> Reading[None]:
        is_argument = len(self._out.path) == 1 and not is_key
        self._scan.take(len(mark))
        self._out.write('"')
        if self._syntax == PYTHON:
            # Its templates escape no quotes.
            self._out.value_ends.update((mark + ")", mark + ","))
        if mark == self._syntax.raw_quote:
            self._out.value_ends.add(mark)
            yield from self._raw(mark, is_argument)
        elif self._syntax == PYTHON and mark == "'" and is_argument:
            yield from self._python_argument()
        else:
            yield from self._quoted(mark)
        self._out.write('"')

    def unopened(self) -> Reading[bool]:
        """Read a raw string that has only its closing marker, if one lies ahead."""
        scan, out, mark = self._scan, self._out, self._syntax.raw_quote
        if not mark or len(out.path) != 1 or out.kinds != {"string"}:
            return False
        start, parts = scan.mark(), list[str]()
        is_closed = (yield from scan.until((mark,), parts.append)) and (yield from self._closes(0))
        text = "".join(parts)
        if is_closed and not any(map(out.awaits, _NEXT_KEY.findall(text))):
            scan.take(len(mark))
            out.note("missing_tag")
            out.write(quote(text))
            return True
        if not scan.rewind(start):
            raise MalformedError
        return False

    def _write(self, text: str) -> None:
        self._out.write(escape(text))

    def _python_argument(self) -> Reading[None]:
        """Templates write it as it is, so only in a valid literal is a backslash an escape."""
        scan, out, start = self._scan, self._out, self._scan.mark()
        yield from scan.until(("'", "\\"), self._write)
        held = scan.mark()
        unescaped = yield from out.captured(self._quoted("'", may_hold_mark=True))
        is_literal = _PYTHON_LITERAL.fullmatch(scan.since(start))
        out.write(unescaped if is_literal else escape(scan.since(held).removesuffix("'")))

    def _quoted(self, mark: str, *, may_hold_mark: bool = False) -> Reading[None]:
        scan = self._scan
        while stop := (yield from scan.until((mark, "\\"), self._write)):
            scan.take(1)
            if stop == "\\":
                self._out.write((yield from self._escape()))
            elif not may_hold_mark or (yield from self._followed_by(_AFTER_PYTHON_STRING, 0)):
                return
            else:
                self._write(stop)
        raise MalformedError

    def _raw(self, mark: str, is_argument: bool) -> Reading[None]:
        scan, out = self._scan, self._out
        if (yield from scan.has(mark)) and not (yield from self._closes(0)):
            # Doubled, or the string's own.
            raise MalformedError("ambiguous")
        # It may have ended at an earlier key, so a later place is not the only reading.
        may_mend = is_argument
        is_past_the_end = False
        stops = stops_of((mark, ",", ":", "}", self._ending))
        while stop := (yield from scan.until(stops, self._write)):
            if stop == mark:
                if (yield from self._skip_closing(mark)):
                    return
                if is_past_the_end:
                    raise MalformedError("ambiguous")
                out.holds_tags = True
            elif stop == self._ending:
                is_past_the_end = True
            elif (next_key := (yield from self._ran_over(stop, mark))) is not None:
                if not may_mend or (stop != "}" and not self._is_due(next_key)):
                    raise MalformedError("ambiguous")
                out.note("missing_tag")
                return
            elif stop == "," and (key := (yield from scan.sees(", {name}:"))):
                may_mend &= not out.awaits(key.slots["name"])
            self._write(scan.take(len(stop)))
        raise MalformedError

    def _skip_closing(self, mark: str) -> Reading[bool]:
        if (yield from self._scan.has(mark * 2)) and (yield from self._closes(len(mark))):
            raise MalformedError("ambiguous")
        is_closing = yield from self._closes(0)
        self._scan.take(len(mark) * is_closing)
        return is_closing

    def _ran_over(self, stop: str, mark: str) -> Reading[str | None]:
        """Whether the call ends or another string opens here; if so, that string's key or ""."""
        scan = self._scan
        if stop == "}":
            end = (yield from scan.sees("} " + self._ending)) if self._ending else None
            is_over = end and (yield from scan.ends_or_sees(["<"], end.length))
            return "" if is_over and not self._out.holds_tags else None
        found = yield from scan.sees_any((f", {{name}}: {mark}", f"{stop} {mark}"))
        if found and not (yield from self._closes(found.length - len(mark))):
            return found.slots.get("name", "")
        return None

    def _is_due(self, key: str) -> bool:
        return key in self._out.required and self._out.awaits(key)

    def _closes(self, offset: int) -> Reading[bool]:
        """Whether the raw quote at `offset` ends a string."""
        return self._followed_by(_AFTER_RAW_STRING, offset + len(self._syntax.raw_quote))

    def _followed_by(self, formats: tuple[str, ...], offset: int) -> Reading[bool]:
        if (yield from self._scan.sees_any(formats, offset)):
            return True
        last = yield from self._scan.sees(self._syntax.close, offset)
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
