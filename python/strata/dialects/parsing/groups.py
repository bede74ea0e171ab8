"""Reads groups of adjacent calls: those that the family's opener announces, and doubtful ones."""

import re
from collections.abc import Sequence
from functools import cache, cached_property

from strata.dialects.dialect import Calls, Dialect, Inline
from strata.dialects.formats import first_word, is_marked, misspellings
from strata.dialects.parsing.calls import CallReader, Offer
from strata.dialects.parsing.scanner import MalformedError, Reading, Scanner
from strata.dialects.parsing.sinks import BufferedCalls, CallSink
from strata.dialects.parsing.tags import call_starts, closing_tags
from strata.events import BrokenCall, Repair, RepairKind


class BrokenGroupError(Exception):
    def __init__(self, call: BrokenCall, *, started: bool, taken: str) -> None:
        self.call = call
        # Part of the call has gone to the sink.
        self.started = started
        # Text of a call that never started, where the scanner could not go back to it.
        self.taken = taken


class CallGroupReader:
    def __init__(self, scan: Scanner, dialect: Dialect, offer: Offer) -> None:
        self._scan, self._offer = scan, offer
        self._own, self._siblings = dialect.calls, dialect.siblings
        self._ends = dialect.message_ends
        # The syntax of the group that is being read, or of the last.
        self.syntax = dialect.calls
        # The last group had the marker that ends one.
        self._is_closed = False
        # The tool of the last call that was tried.
        self.tool: str | None = None

    def read(self, sink: CallSink) -> Reading[None]:
        """A group that starts with the family's own opener, whoever's syntax follows that."""
        sign = self._own.sign
        alike = [sibling for sibling in self._siblings if sign and sibling.sign == sign]
        yield from self._first_of([self._own, *alike], sink)

    def try_quoted(self) -> Reading[BufferedCalls | str]:
        """Calls in a quotation count only if they end the turn. Otherwise, the text taken."""
        start, buffered = self._scan.mark(), BufferedCalls()
        try:
            while (yield from self._scan.sees(self._own.sign)):
                yield from self.read(buffered)
                yield from self.skip_leftovers(buffered)
            if (yield from self._scan.at_end()):
                return buffered
        except BrokenGroupError:
            pass
        return self._give_back(start)

    def may_start(self) -> Reading[bool]:
        """Whether any call starts with the next character. Most lines need no closer look."""
        return (yield from self._scan.next_char()) in self._initials

    @cached_property
    def _initials(self) -> set[str]:
        formats = (f for syntax in (self._own, *self._siblings) for f in _announcements(syntax))
        return {word[0] for word in (*map(first_word, formats), *self._offer.tools) if word}

    def try_doubtful(self, sink: CallSink, *, starts_reply: bool) -> Reading[BufferedCalls | str]:
        """Calls without the family's opener count only if they are closed, or end the turn.

        If nothing marks them at all, they must be the whole reply.
        `sink` hears of a call that stays text.
        """
        scan, buffered = self._scan, BufferedCalls()
        start, self.tool = scan.mark(), None
        try:
            while syntaxes := (yield from self._announced()):
                is_wrapped = yield from scan.sees_any(s.sign for s in syntaxes)
                yield from self._first_of(syntaxes, buffered)
                starts_reply |= bool(is_wrapped) or self.syntax.has_marked_head
                if not self._is_closed:
                    yield from self.skip_leftovers(buffered)
                if self._is_closed or (starts_reply and (yield from scan.ends_or_sees(self._ends))):
                    return buffered
        except BrokenGroupError:
            pass
        if buffered.name:
            sink.add_slip(BrokenCall("cut_off" if scan.cut else "ambiguous", buffered.name))
        return self._give_back(start)

    def skip_leftovers(self, sink: CallSink) -> Reading[None]:
        """Closing tags and brackets after the end of a group."""
        brackets = ("}", "]") if isinstance(self.syntax.arguments, Inline) else ()
        while not (yield from self._scan.sees(self._own.sign)) and (
            yield from self._scan.skip(*closing_tags(self.syntax), *brackets)
        ):
            sink.add_slip(Repair("extra_tag", self.tool))

    def _give_back(self, start: int) -> str:
        return "" if self._scan.rewind(start) else self._scan.since(start)

    def _announced(self) -> Reading[list[Calls]]:
        """The syntaxes in which a call may start here, as a glance shows."""
        scan, found = self._scan, []
        for syntax in (self._own, *self._siblings):
            if syntax is not self._own and syntax.head == self._own.head:
                # Only its opener tells it from the family's own.
                found += [syntax] * bool((yield from scan.sees(syntax.sign)))
                continue
            starts_with_name = not (first_word(syntax.head) or syntax.opener.endswith("["))
            is_named = starts_with_name and (yield from scan.spells(self._offer.tools))
            if is_named or (yield from scan.sees_any(_announcements(syntax))):
                found.append(syntax)
        return found

    def _first_of(self, syntaxes: Sequence[Calls], sink: CallSink) -> Reading[None]:
        errors = []
        for self.syntax in syntaxes:
            try:
                return (yield from self._run(sink))
            except BrokenGroupError as error:
                if error.started or error.taken:
                    raise
                errors.append(error)
        raise next((error for error in errors if error.call.tool), errors[0])

    def _run(self, sink: CallSink) -> Reading[None]:
        scan, syntax = self._scan, self.syntax
        start, self._is_closed, is_first = scan.mark(), False, True
        repairs = yield from self._opener()
        # A bare bracket is no more than a hint.
        is_doubtful = bool({"other_syntax", "missing_opener"} & {*repairs}) or syntax.opener == "["
        while True:
            call = CallReader(scan, syntax, self._offer, sink, is_doubtful=is_doubtful)
            for kind in repairs:
                call.note(kind)
            try:
                yield from call.read()
            except MalformedError as error:
                self.tool = call.name or self.tool
                taken = "" if call.started else self._give_back(start)
                if is_first or call.started or taken or scan.cut:
                    broken = BrokenCall(error.kind, call.name or None)
                    started = call.started or (scan.cut and not is_first)
                    raise BrokenGroupError(broken, started=started, taken=taken) from None
                break
            self.tool, repairs, is_first = call.name, [], False
            if (yield from self._closer(sink)):
                return
            if syntax.separator is None or not (yield from scan.next_char()):
                break
            start = scan.mark()
            yield from scan.skip(syntax.separator)
        if syntax.closer and not scan.cut:
            sink.add_slip(Repair("missing_tag", self.tool))

    def _opener(self) -> Reading[list[RepairKind]]:
        scan, syntax = self._scan, self.syntax
        repairs: list[RepairKind] = [] if syntax is self._own else ["other_syntax"]
        if (yield from scan.skip(syntax.sign)):
            while (yield from scan.skip(syntax.sign)):
                repairs.append("extra_tag")
        elif syntax.sign:
            repairs.append("missing_opener")
            if not (yield from scan.sees_any(call_starts(syntax)[1:])):
                yield from scan.skip(*misspellings(syntax.sign))
        if syntax.opener.endswith("[") and not (yield from scan.skip("[")):
            if not syntax.sign:
                raise BrokenGroupError(BrokenCall("syntax"), started=False, taken="")
            repairs.append("missing_tag")
        return repairs

    def _closer(self, sink: CallSink) -> Reading[bool]:
        """Take the closer, and any stray tags before it."""
        scan, syntax = self._scan, self.syntax
        self._is_closed = not syntax.closer and is_marked(syntax.tail)
        while syntax.closer:
            if (yield from scan.skip(syntax.closer)):
                self._is_closed = is_marked(syntax.closer)
                return True
            if not (yield from scan.skip(*closing_tags(syntax))):
                break
            sink.add_slip(Repair("extra_tag", self.tool))
        return False


@cache
def _announcements(syntax: Calls) -> tuple[str, ...]:
    """Ways for a group to start: with its opener, with that misspelled, or with its first head."""
    head = syntax.head
    if syntax.is_object:
        head = re.sub(r'(?<=")(?=[:,])|(?<=\{)(?=")', " ", head.partition("{name}")[0])
    elif isinstance(syntax.arguments, Inline) and not syntax.tail:
        head += syntax.arguments.open
    bracket = syntax.opener.removeprefix(syntax.sign)
    heads = [f"{sign} {bracket} {head}" for sign in ("", *misspellings(syntax.sign))]
    heads += ['{ "arguments" :'] * syntax.is_object
    return (syntax.sign, *filter(first_word, heads))
