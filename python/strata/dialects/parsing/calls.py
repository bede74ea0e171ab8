"""Reads one call, from its head through its tail."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from strata.dialects.dialect import JSON, Calls, Inline, Tagged
from strata.dialects.formats import is_marked, misspellings
from strata.dialects.parsing.arguments import Arguments
from strata.dialects.parsing.inline import InlineReader, to_json
from strata.dialects.parsing.names import offered_name
from strata.dialects.parsing.nested import NestedReader
from strata.dialects.parsing.scanner import MalformedError, Match, Reading, Scanner, discard
from strata.dialects.parsing.sequel import check_no_value_goes_on
from strata.dialects.parsing.sinks import BufferedCalls, CallSink
from strata.dialects.parsing.tagged import TaggedReader
from strata.dialects.parsing.tags import call_starts, sees_stray
from strata.dialects.schema import Schema
from strata.events import Repair, RepairKind

_KEY_BEFORE_NAME = re.compile(r'"(\w+)":\s*"\{name\}"')
_LAST_KEY = re.compile(r'"(\w+)":\s*$')
_MAX_NAME_CHARS = 256
_FRAME_KEYS = {"id", "type", "name", "tool_call_id"}


@dataclass(frozen=True, slots=True)
class Offer:
    """What a reply's calls are read against."""

    tools: Mapping[str, Schema]
    # A token mask waits for each call's end, so the reader must not wait for what follows it.
    is_constrained: bool = False


@cache
def _object_keys(syntax: Calls) -> tuple[set[str], set[str]]:
    """The keys of a call's name, and of its arguments."""
    return (
        {"name", *_KEY_BEFORE_NAME.findall(syntax.head)},
        {"arguments", "parameters", *_LAST_KEY.findall(syntax.head)},
    )


class CallReader:
    """A call starts only with its first argument text: until then, it may yet be prose.

    One that `is_doubtful` must name an offered tool, and have nothing else wrong with its frame.
    """

    def __init__(
        self, scan: Scanner, syntax: Calls, offer: Offer, sink: CallSink, *, is_doubtful: bool
    ) -> None:
        self._scan, self._syntax, self._offer, self._sink = scan, syntax, offer, sink
        self._is_doubtful = is_doubtful
        self._out = Arguments(self._write, self.note, is_constrained=offer.is_constrained)
        self._written: list[str] = []
        self._repairs: dict[RepairKind, None] = {}
        self._has_tail = True
        self.name = ""

    @property
    def started(self) -> bool:
        """Whether part of the call has gone to the sink."""
        return bool(self._written)

    def note(self, kind: RepairKind) -> None:
        self._repairs[kind] = None

    def read(self) -> Reading[None]:
        label = yield from (self._object() if self._syntax.is_object else self._headed())
        scan, closer = self._scan, self._syntax.closer
        written = scan.pending(len(closer) + 1)
        self._sink.finish_arguments(closer[len(written) :] if closer.startswith(written) else "")
        if isinstance(self._syntax.arguments, Inline) and not self._offer.is_constrained:
            yield from self._check_no_argument_follows()
        is_buffered = isinstance(self._sink, BufferedCalls)
        if self._out.value_ends and not (is_buffered and self._offer.is_constrained):
            yield from check_no_value_goes_on(
                scan,
                self._syntax,
                self._out.value_ends,
                has_tail=self._has_tail,
                is_quoted=is_buffered and not self._is_doubtful,
            )
        self._sink.end_call(label)
        for kind in self._repairs:
            self._sink.add_slip(Repair(kind, self.name))

    def _write(self, text: str) -> None:
        if not self.started:
            self._sink.start_call(self.name)
        self._written.append(text)
        self._sink.add_arguments(text)

    def _take_name(self, written: str, *, must_be_offered: bool) -> None:
        """A name that no tool has is passed on, for the client to tell the model so."""
        name = offered_name(written, self._offer.tools)
        if not 0 < len(written) <= _MAX_NAME_CHARS or (name is None and must_be_offered):
            raise MalformedError
        self.name = name or written
        self._out.parameters = self._offer.tools.get(self.name, {})
        if self.name != written:
            self.note("tool_name")

    def _headed(self) -> Reading[str]:
        scan, syntax, out = self._scan, self._syntax, self._out
        is_inline = isinstance(syntax.arguments, Inline)
        has_no_body = not is_inline and syntax.head.endswith(">")
        if head := has_no_body and (yield from scan.skip(syntax.head.removesuffix(">") + "/>")):
            self._take_name(head.slots["name"], must_be_offered=True)
            out.note("missing_tag")
            out.check_tags()
            self._write("{}")
            return ""
        slots = yield from self._head()
        yield from self._arguments()
        self._has_tail = not syntax.tail or bool((yield from scan.skip(syntax.tail)))
        if not self._has_tail:
            if self._is_doubtful and not (yield from self._ends_without_a_tail()):
                raise MalformedError
            # Inline arguments have shown their own end.
            (self.note if is_inline else out.note)("missing_tag")
        out.check_tags()
        if not is_inline:
            self._write("}" if out.members else "{}")
        return slots.get("id") or slots.get("index", "")

    def _ends_without_a_tail(self) -> Reading[bool]:
        """Whether its closer follows; or, after arguments that show it is meant, nothing else."""
        scan, syntax = self._scan, self._syntax
        if (yield from scan.sees(syntax.closer)):
            return True
        is_meant = self.started and syntax.has_marked_head
        return is_meant and (yield from scan.ends_or_sees(call_starts(syntax)))

    def _head(self) -> Reading[dict[str, str]]:
        scan, syntax = self._scan, self._syntax
        head = yield from scan.skip(syntax.head, *syntax.other_heads)
        head = head or (yield from self._misspelled_head())
        self._take_name(head.slots["name"], must_be_offered=self._is_doubtful)
        again = is_marked(syntax.head) and (yield from scan.sees(syntax.head))
        if again and again.slots["name"] == head.slots["name"]:
            scan.take(again.length)
            self.note("extra_tag")
        return head.slots

    def _misspelled_head(self) -> Reading[Match]:
        for format in () if self._is_doubtful else misspellings(self._syntax.head):
            head = yield from self._scan.sees(format)
            if head and offered_name(head.slots["name"], self._offer.tools):
                self._scan.take(head.length)
                self.note("extra_tag" if len(format) > len(self._syntax.head) else "missing_tag")
                return head
        raise MalformedError

    def _arguments(self) -> Reading[None]:
        scan, syntax, out = self._scan, self._syntax, self._out
        arguments = syntax.arguments
        if isinstance(arguments, Inline):
            while stray := (yield from sees_stray(scan, syntax)):
                scan.take(stray.length)
                self.note("extra_tag")
            yield from self._inline(arguments)
        elif isinstance(arguments, Tagged):
            yield from TaggedReader(scan, syntax, arguments, out).arguments()
        else:
            yield from NestedReader(scan, syntax, arguments, out).arguments()

    def _inline(self, syntax: Inline) -> Reading[None]:
        yield from self._scan.space()
        start, repairs = self._scan.mark(), len(self._repairs)
        yield from InlineReader(self._scan, syntax, self._out, self._syntax.ending).arguments()
        is_unexplained = syntax == JSON and len(self._repairs) == repairs
        if is_unexplained and self._scan.since(start) != "".join(self._written):
            self.note("loose_json")

    def _object(self) -> Reading[str]:
        scan, syntax = self._scan, self._syntax
        name_keys, argument_keys = _object_keys(syntax)
        if not (yield from scan.skip("{")):
            raise MalformedError
        others: dict[str, str] = {}
        while True:
            key = _string((yield from self._whole_value()))
            if not (yield from scan.skip(":")):
                raise MalformedError
            awaits_arguments = self.name and not self.started
            if key in name_keys and not self.name:
                # With no opener, only a tool's name tells a call from an answer in JSON.
                must_be_offered = self._is_doubtful or not syntax.opener
                name = _string((yield from self._whole_value()))
                self._take_name(name, must_be_offered=must_be_offered)
            elif key in argument_keys and awaits_arguments and (yield from scan.sees("{")):
                yield from self._inline(JSON)
            else:
                others[key] = yield from self._whole_value()
            if not (yield from scan.skip(",")):
                break
        is_closed = yield from scan.skip("}")
        if not is_closed:
            self.note("missing_tag")
        if not self.started:
            if not self.name or not (is_closed or (yield from scan.at_end())):
                raise MalformedError
            self._write(self._late_arguments(others, argument_keys))
        # A brace came too early, and left an argument outside.
        if any(map(self._out.awaits, others.keys() - argument_keys - _FRAME_KEYS)):
            raise MalformedError("ambiguous")
        return _string(others.get("id", ""))

    def _whole_value(self) -> Reading[str]:
        out = Arguments(discard, self.note)
        yield from self._scan.space()
        return (yield from out.captured(InlineReader(self._scan, JSON, out).value()))

    def _late_arguments(self, others: dict[str, str], keys: set[str]) -> str:
        """Arguments that came before the name, as a string of JSON, or not at all."""
        given = [text for key, text in others.items() if key in keys]
        if not others and self._syntax.opener and not self._is_doubtful:
            return "{}"
        arguments = to_json(_string(given[0]) or given[0], self._out) if given else None
        if arguments is None or not arguments.startswith("{"):
            raise MalformedError
        if _string(given[0]):
            self.note("quoted_json")
        return arguments

    def _check_no_argument_follows(self) -> Reading[None]:
        """One brace too many is harmless, unless it closed the arguments before their end."""
        while (yield from self._scan.skip("}")):
            self.note("extra_tag")
        follower = yield from self._scan.sees_any((', "{key}":', ", {name}:"))
        if follower and self._out.awaits(min(follower.slots.values())):
            raise MalformedError("ambiguous")


def _string(value: str) -> str:
    """What a JSON string says; empty for any other value."""
    return str(json.loads(value)) if value.startswith('"') else ""
