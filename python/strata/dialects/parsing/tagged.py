"""Turns tagged arguments into JSON as they arrive. Only the schema can tell `007` from 7."""

import json

from strata.dialects.dialect import Calls, Tagged
from strata.dialects.parsing.inline import escape, quote, to_json
from strata.dialects.parsing.scanner import MalformedError, Reading, Scanner, Write
from strata.dialects.schema import ALL_KINDS, Schema, argument_schema, has_type, kinds

_STARTS = {
    "null": ("null", "None"),
    "boolean": ("true", "false", "True", "False"),
    "number": tuple("-0123456789"),
    "array": ("[",),
    "object": ("{",),
}
_STATED_KINDS = {"true": frozenset({"string"}), "false": ALL_KINDS - {"string"}}


class TaggedReader:
    def __init__(self, scan: Scanner, calls: Calls, syntax: Tagged, write: Write) -> None:
        self._scan = scan
        self._syntax = syntax
        self._ends = (calls.tail, calls.closer)
        self._write = write

    def arguments(self, parameters: Schema) -> Reading[None]:
        before = "{"
        while tag := (yield from self._scan.skip(self._syntax.open)):
            key = tag.slots["key"].strip()
            self._write(f"{before}{quote(key)}:")
            stated = _STATED_KINDS.get(tag.slots.get("string", ""))
            schema = argument_schema(parameters, key)
            yield from self._value(stated or kinds(schema, parameters), schema, parameters)
            before = ","
        if not (yield from self._sees_any(self._ends, 0)):
            raise MalformedError
        self._write("{}" if before == "{" else "}")

    def _value(self, allowed: frozenset[str], schema: Schema, root: Schema) -> Reading[None]:
        if (yield from self._scan.has(self._syntax.frame)):
            self._scan.take(len(self._syntax.frame))
        if "string" in allowed and not (yield from self._may_be_other(allowed)):
            self._write('"')
            yield from self._text(lambda text: self._write(escape(text)))
            self._write('"')
            return
        # Held whole, so that what turns out not to be JSON can still be sent as a string.
        parts: list[str] = []
        yield from self._text(parts.append)
        text = "".join(parts)
        spelled = to_json(text)
        # Where `1.5` may be a string or an integer, it is a string.
        if spelled and "string" in allowed and not has_type(_parsed(spelled), schema, root):
            spelled = None
        self._write(spelled or quote(text))

    def _may_be_other(self, allowed: frozenset[str]) -> Reading[bool]:
        for kind in sorted(allowed - {"string"}):
            for start in _STARTS[kind]:
                if (yield from self._scan.has(start)):
                    return True
        return False

    def _text(self, write: Write) -> Reading[None]:
        """Read up to the closing tag that another argument or the call's end follows."""
        scan, syntax = self._scan, self._syntax
        while close := (yield from scan.until((syntax.frame + syntax.close, syntax.close), write)):
            if (yield from self._sees_any((syntax.open, *self._ends), len(close))):
                scan.take(len(close))
                return
            write(scan.take(len(close)))
        raise MalformedError

    def _sees_any(self, formats: tuple[str, ...], offset: int) -> Reading[bool]:
        for format in formats:
            if (yield from self._scan.sees(format, offset)):
                return True
        return (yield from self._scan.at_end(offset))


def _parsed(spelled: str) -> object:
    # Python refuses to read an integer of thousands of digits, and only types matter here.
    return json.loads(spelled, parse_int=float)
