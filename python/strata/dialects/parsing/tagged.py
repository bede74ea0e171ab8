"""Turns tagged arguments into JSON as they arrive. Only the schema can tell `007` from 7."""

import json

from strata.dialects.dialect import Calls, Tagged
from strata.dialects.formats import misspellings
from strata.dialects.parsing.arguments import Arguments, escape, quote
from strata.dialects.parsing.inline import to_json
from strata.dialects.parsing.scanner import MalformedError, Match, Reading, Scanner, Write, finish
from strata.dialects.parsing.tags import call_ends, sees_stray
from strata.dialects.parsing.value_end import End, EndFinder, value_stops
from strata.dialects.schema import ALL_KINDS, has_type

_STARTS = {
    "null": ("null", "None"),
    "boolean": ("true", "false", "True", "False"),
    "number": tuple("-0123456789"),
    "array": ("[",),
    "object": ("{",),
}
_STRING = frozenset({"string"})


def typed(text: str, allowed: frozenset[str], out: Arguments) -> str:
    """The JSON for a value that was written as plain text."""
    spelled = None if allowed == _STRING else to_json(text, out)
    if spelled and "string" in allowed:
        # Python refuses to read an integer of thousands of digits, and only types matter here.
        value = json.loads(spelled, parse_int=float)
        # Where `1.5` may be a string or an integer, it is a string.
        if isinstance(value, str) or not has_type(value, out.schema, out.parameters):
            spelled = None
    return spelled or quote(text)


class TaggedReader:
    def __init__(self, scan: Scanner, calls: Calls, syntax: Tagged, out: Arguments) -> None:
        self._scan, self._calls, self._syntax, self._out = scan, calls, syntax, out

    def arguments(self) -> Reading[None]:
        scan, out = self._scan, self._out
        while True:
            start = scan.mark()
            if not (tag := (yield from self._next_tag())):
                return
            key = tag.slots["key"].strip()
            if out.value_ends and self._may_be_text(key, scan.since(start)):
                raise MalformedError("ambiguous")
            text_before = f"{',' if out.members else '{'}{quote(key)}:"
            yield from out.member(out.members, key, text_before, self._value(tag))

    def _may_be_text(self, key: str, written: str) -> bool:
        """Whether an argument's tag, with all that was `written` for it, may be the last string's.

        A call needs each required argument once. Another counts only if its tag has no slip, and
        one that the tool lacks only if it also stands where the syntax puts it.
        """
        out, open = self._out, self._syntax.open
        if key in out.required and key not in out.members:
            return False
        is_unknown = bool(out.declared) and key not in out.declared
        if is_unknown and open[0].isspace() and not written[:1].isspace():
            return True
        found = finish(Scanner.of(written).sees(open))
        return found is None or found.length < len(written) or found.slots["key"].strip() != key

    def _next_tag(self) -> Reading[Match | None]:
        """Take an argument's opening tag. None at the end of the call."""
        scan, out = self._scan, self._out
        while not (tag := (yield from self._sees_open(0))):
            if end := (yield from scan.sees_any(call_ends(self._calls))):
                is_final = out.is_constrained or end.slots
                if is_final or not (later := (yield from self._sees_open(end.length))):
                    return None
                # An argument after the end is this call's only if the call needs it.
                if later.slots["key"] not in out.required - out.members.keys():
                    raise MalformedError("ambiguous")
            elif (yield from scan.at_end()):
                return None
            elif tag := (yield from self._sees_misspelled_open()):
                out.note("missing_tag")
                break
            if not (stray := end or (yield from sees_stray(scan, self._calls))):
                return (yield from self._only_argument())
            if any(close in scan.pending(stray.length) for close in out.value_ends):
                raise MalformedError("ambiguous")
            scan.take(stray.length)
            out.note("extra_tag")
        scan.take(tag.length)
        return tag

    def _sees_open(self, offset: int) -> Reading[Match | None]:
        tag = yield from self._scan.sees(self._syntax.open, offset)
        if tag and "<" in tag.slots["key"] and tag.slots["key"] not in self._out.declared:
            return None
        return tag

    def _sees_misspelled_open(self) -> Reading[Match | None]:
        for format in misspellings(self._syntax.open):
            tag = yield from self._scan.sees(format)
            if tag and tag.slots["key"].strip() in self._out.declared:
                gap = format[len(format.rstrip()) :]
                length = tag.length + len(gap) * (yield from self._scan.has(gap, tag.length))
                return Match(length, tag.slots)
        return None

    def _only_argument(self) -> Reading[Match]:
        """A value with no opening tag can only be that of the one argument left."""
        scan, out = self._scan, self._out
        if not any(map(out.awaits, out.declared)) or (yield from scan.sees("<")):
            raise MalformedError
        start, stops = scan.mark(), value_stops(self._calls, self._syntax)
        yield from scan.until(stops)
        is_closed = yield from self._sees_close()
        if not (scan.rewind(start) and is_closed):
            raise MalformedError
        yield from scan.wait_for_end()
        key = EndFinder(scan, self._calls, self._syntax, out).only_missing_key(0)
        if key is None:
            raise MalformedError("ambiguous")
        text_before = self._syntax.open.partition("<")[0]
        scan.take(len(text_before) * (yield from scan.has(text_before)))
        out.note("missing_tag")
        return Match(0, {"key": key})

    def _value(self, tag: Match) -> Reading[None]:
        scan, out, frame = self._scan, self._out, self._syntax.frame
        scan.take(len(frame) * (yield from scan.has(frame)))
        allowed = own = out.kinds
        if stated := tag.slots.get("string") or tag.slots.get("kind"):
            allowed = _STRING if stated in ("true", "string") else ALL_KINDS - _STRING
        is_quoted = allowed == _STRING and "string" not in own
        if is_quoted and (yield from self._may_be(own & {"array", "object"})):
            out.note("quoted_json")
            allowed = own
        if "string" in allowed:
            out.value_ends.add(self._syntax.close)
        if "string" in allowed and not (yield from self._may_be(allowed - _STRING)):
            out.write('"')
            yield from self._text(lambda text: out.write(escape(text)))
            out.write('"')
            return
        # Held whole, so that what turns out not to be JSON can still be sent as a string.
        parts: list[str] = []
        yield from self._text(parts.append)
        out.write(typed("".join(parts), allowed, out))

    def _may_be(self, kinds: frozenset[str]) -> Reading[bool]:
        for kind in sorted(kinds):
            for start in _STARTS[kind]:
                if (yield from self._scan.has(start)):
                    return True
        return False

    def _text(self, write: Write) -> Reading[None]:
        """A value streams up to its first tag, which is nearly always the one that closes it."""
        scan, out, stops = self._scan, self._out, value_stops(self._calls, self._syntax)
        start = scan.mark()
        if not (yield from scan.until(stops, write)):
            raise MalformedError
        if close := (yield from self._sees_close()):
            scan.take(close.length)
            return
        streamed = scan.since(start)
        yield from scan.wait_for_end()
        try:
            end: End = EndFinder(scan, self._calls, self._syntax, out).find(streamed)
        except MalformedError:
            scan.take(scan.pending_chars)
            raise
        text = scan.take(end.resume)[: end.stop]
        write(text)
        out.holds_tags |= any(stop in text for stop in stops)
        if end.repair:
            out.note(end.repair)

    def _sees_close(self) -> Reading[Match | None]:
        """A closing tag right here, which another argument or the call's end follows."""
        scan, syntax = self._scan, self._syntax
        offset = len(syntax.frame) * (yield from scan.has(syntax.frame))
        if not (yield from scan.has(syntax.close, offset)):
            return None
        offset += len(syntax.close)
        is_another = yield from self._sees_open(offset)
        goes_on = is_another or (yield from scan.ends_or_sees(call_ends(self._calls), offset))
        return Match(offset, {}) if goes_on else None
