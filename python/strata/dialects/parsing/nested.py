"""Turns nested elements into JSON. The prefix is a token of its own, which has no escape."""

from strata.dialects.dialect import Calls, Nested
from strata.dialects.parsing.arguments import Arguments, Members, escape, quote
from strata.dialects.parsing.inline import MAX_DEPTH
from strata.dialects.parsing.scanner import MalformedError, Match, Reading, Scanner
from strata.dialects.parsing.tagged import typed
from strata.dialects.parsing.tags import call_ends
from strata.events import RepairKind

# What an element without content stands for, by preference.
_EMPTY = {"string": '""', "array": "[]", "object": "{}", "null": "null"}


class NestedReader:
    def __init__(self, scan: Scanner, calls: Calls, syntax: Nested, out: Arguments) -> None:
        self._scan, self._syntax, self._out = scan, syntax, out
        self._ends = call_ends(calls)

    def arguments(self) -> Reading[None]:
        scan, out = self._scan, self._out
        while True:
            yield from self._members(out.members)
            if end := (yield from scan.sees_any(self._ends)):
                # The call has ended too early.
                is_final = out.is_constrained or end.slots
                if not is_final and (yield from self._sees_open(end.length)):
                    raise MalformedError("ambiguous")
                return
            if (yield from scan.at_end()):
                return
            if (yield from scan.sees_any((self._syntax.close, self._syntax.prefix))):
                yield from self._mend("extra_tag")
                yield from scan.skip(self._syntax.close, self._syntax.prefix)
            else:
                yield from self._unopened()

    def _unopened(self) -> Reading[None]:
        """A value that only its closing tag names."""
        scan, out, start = self._scan, self._out, self._scan.mark()
        yield from scan.until((self._syntax.prefix,))
        close = yield from scan.sees(self._syntax.close)
        if not (scan.rewind(start) and close and out.awaits(key := close.slots["key"])):
            raise MalformedError
        yield from self._mend("missing_tag")
        out.holds_tags |= bool((yield from scan.sees("<")))
        yield from self._member(out.members, key)

    def _members(self, members: Members) -> Reading[None]:
        while key := (yield from self._skip_open()):
            yield from self._member(members, key)

    def _member(self, members: Members, key: str) -> Reading[None]:
        text_before = f"{',' if members else '{'}{quote(key)}:"
        return self._out.member(members, key, text_before, self._value(key))

    def _sees_open(self, offset: int = 0) -> Reading[Match | None]:
        tag = yield from self._scan.sees(self._syntax.open, offset)
        is_key = tag and not tag.slots["key"].startswith("/") and '="' not in tag.slots["key"]
        return tag if is_key and not (yield from self._scan.sees_any(self._ends, offset)) else None

    def _skip_doubled_prefix(self) -> Reading[None]:
        while (yield from self._scan.has(self._syntax.prefix * 2)):
            yield from self._mend("extra_tag")
            self._scan.take(len(self._syntax.prefix))

    def _mend(self, kind: RepairKind) -> Reading[None]:
        """What looks like a slip may be text, if a string's closing tag is still to come."""
        if self._out.value_ends:
            yield from self._scan.wait_for_end()
        rest = self._scan.pending()
        for close in self._out.value_ends:
            before, found, _ = rest.partition(close)
            if found and close.replace("</", "<") not in before:
                raise MalformedError("ambiguous")
        self._out.note(kind)

    def _skip_open(self) -> Reading[str]:
        yield from self._skip_doubled_prefix()
        tag = yield from self._sees_open()
        return tag.slots["key"] if tag and self._scan.take(tag.length) else ""

    def _value(self, key: str) -> Reading[None]:
        out = self._out
        if "string" in out.kinds:
            out.value_ends.add(self._syntax.close.replace("{key}", key))
        yield from self._skip_doubled_prefix()
        child = yield from self._sees_open()
        if len(out.path) >= MAX_DEPTH:
            raise MalformedError
        if child and out.kinds == {"string"}:
            raise MalformedError("ambiguous")
        if child and child.slots["key"] == key and not out.kinds & {"object", "array"}:
            self._scan.take(child.length)
            out.note("extra_tag")
            child = None
        if child is None:
            yield from self._scalar(key)
            return
        if child.slots["key"] == self._syntax.item and "array" in out.kinds:
            text_before = "["
            while name := (yield from self._skip_open()):
                if name != self._syntax.item:
                    raise MalformedError
                out.write(text_before)
                text_before = ","
                with out.inside(None):
                    yield from self._value(name)
            out.write("]")
        else:
            yield from self._members({})
            out.write("}")
        if not (yield from self._skip_close(key)):
            raise MalformedError

    def _scalar(self, key: str) -> Reading[None]:
        scan, out, allowed = self._scan, self._out, self._out.kinds
        parts: list[str] = []
        streams = allowed == {"string"}
        out.write('"' * streams)
        write = (lambda text: out.write(escape(text))) if streams else parts.append
        prefix, bare_close = self._syntax.prefix, f"</{key}>"
        while stop := (yield from scan.until((prefix, "</"), write)):
            if stop == prefix:
                break
            # Without its prefix, the closing tag is text unless a real tag comes next.
            if (yield from scan.has(bare_close + prefix)) and not (
                yield from scan.has(prefix + bare_close, len(bare_close))
            ):
                scan.take(len(bare_close))
                break
            write(scan.take(len(stop)))
        else:
            raise MalformedError
        if not (yield from self._skip_close(key)):
            close = yield from scan.sees(self._syntax.close)
            is_foreign = close and close.slots["key"] not in [k or "item" for k in out.path[-2:-1]]
            if is_foreign and not (yield from scan.sees_any(self._ends)):
                raise MalformedError("ambiguous")
            yield from self._mend("missing_tag")
        text = "".join(parts)
        empty = next((spelling for kind, spelling in _EMPTY.items() if kind in allowed), '""')
        out.write('"' if streams else typed(text, allowed, out) if text else empty)

    def _skip_close(self, key: str) -> Reading[bool]:
        yield from self._skip_doubled_prefix()
        tag = yield from self._scan.sees(self._syntax.close)
        return bool(tag and tag.slots["key"] == key and self._scan.take(tag.length))
