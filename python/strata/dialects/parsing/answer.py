"""What follows the thinking: visible text, the headers of its messages, and calls."""

from strata.dialects.dialect import Dialect
from strata.dialects.formats import MARKER, first_word, is_marked, misspellings
from strata.dialects.parsing.calls import Offer
from strata.dialects.parsing.groups import BrokenGroupError, CallGroupReader
from strata.dialects.parsing.prose import Prose
from strata.dialects.parsing.quotes import Quotes
from strata.dialects.parsing.scanner import Reading, Scanner, stops_of
from strata.dialects.parsing.sinks import BufferedCalls, Sink
from strata.events import BrokenCall, Repair

# Recipients of a message that are no tools.
_SPEAKERS = ("user", "assistant", "all", "self")


class Answer:
    """With `is_verbatim` the text has a format of its own, in which nothing is taken for a slip."""

    def __init__(
        self,
        scan: Scanner,
        dialect: Dialect,
        offer: Offer,
        sink: Sink,
        *,
        after_marker: bool,
        is_verbatim: bool,
    ) -> None:
        self._scan, self._dialect, self._sink = scan, dialect, sink
        self._has_tools, self._mends = bool(offer.tools), not is_verbatim
        self._groups = CallGroupReader(scan, dialect, offer)
        self._quotes = Quotes()
        self.prose = Prose(
            sink.add_text, after_marker=after_marker, marker_may_follow=self._has_tools
        )
        self._ends = dialect.message_ends
        self._call_words = _call_words(dialect) if self._has_tools else ()
        thinking = dialect.thinking if self._mends else None
        stops = [dialect.message_start, *self._ends, *self._call_words]
        stops += [thinking.open, thinking.close] if thinking else []
        self._stops = stops_of(
            [*filter(is_marked, stops), "\n" * (self._has_tools and self._mends)]
        )
        # Once an opening marker has gone out as text, so does the one that closes it.
        self._has_shown_thinking = self._has_shown_call = False
        # The message's header has marked it as the answer, so that no slip in it is a call.
        self._is_final = False
        # False once something was written that the client does not get.
        self.whole = True

    def read(self, *, prefilled: bool) -> Reading[None]:
        scan = self._scan
        self._is_final = prefilled and bool(self._dialect.text_header)
        if not prefilled:
            yield from self._message_start()
        while stop := (yield from scan.until(self._stops, self._show)):
            if stop == "\n":
                self._show(scan.take(1))
                yield from self._doubtful_calls()
            elif (yield from self._markup()):
                yield from self._doubtful_calls()
            else:
                self._show_marker(stop)
        self.prose.end()

    def start_call(self, name: str) -> None:
        self.prose.marker()
        self._quotes, self._has_shown_call = Quotes(), False
        self._sink.start_call(name)

    def add_arguments(self, text: str) -> None:
        self._sink.add_arguments(text)

    def finish_arguments(self, unclosed: str) -> None:
        self._sink.finish_arguments(unclosed)

    def end_call(self, label: str) -> None:
        self._sink.end_call(label)

    def add_slip(self, slip: Repair | BrokenCall) -> None:
        # A call that went back to being text is reported once, and not at each of its markers.
        is_broken = isinstance(slip, BrokenCall)
        if not (is_broken and self._has_shown_call):
            self._sink.add_slip(slip)
        self._has_shown_call |= is_broken

    def _show(self, text: str) -> None:
        """`text` has just been taken."""
        scan = self._scan
        for run, is_control in scan.split_at_controls(text):
            may_be_stray = run and is_control and self._mends
            if not may_be_stray or self._quotes.fence or self._quotes.in_code:
                self._quotes.add(run)
                self.prose.add(run)
            elif scan.cut:
                # The limit came before it was clear what this token begins.
                scan.take(scan.pending_chars)
                return
            elif not self._has_shown_call:
                self.add_slip(Repair("stray_marker"))

    def _show_marker(self, stop: str) -> None:
        if any(word.startswith(stop) for word in self._call_words):
            is_spoken_of = self._quotes.in_sentence and not self._scan.is_control()
            if not (self._quotes.in_code or is_spoken_of or self._is_in_final(0)):
                self.add_slip(BrokenCall("syntax", self._groups.tool))
            self._has_shown_call = True
        self._show(self._scan.take(len(stop)))

    def _is_in_final(self, offset: int) -> bool:
        """Only a control token leads out of the answer."""
        return self._is_final and not self._scan.is_control(offset)

    def _markup(self) -> Reading[bool]:
        """Take the calls, the boundary or the stray marker that lies ahead, if it is one."""
        scan, dialect = self._scan, self._dialect
        # Where a call needs a message of its own, its opener in the answer is only shown.
        may_call = self._has_tools and not (dialect.calls.address and self._is_in_final(0))
        if may_call and (yield from scan.sees(dialect.calls.sign)):
            if self._quotes.in_code:
                return self._settle((yield from self._groups.try_quoted()))
            return (yield from self._calls())
        if (yield from self._sees_boundary()):
            yield from scan.skip(*self._ends)
            yield from self._message_start()
            return True
        return (yield from self._doubtful_calls()) or (yield from self._stray())

    def _sees_boundary(self) -> Reading[bool]:
        """Whether a message ends or starts here. In a quotation, it must be followed by markup."""
        scan, dialect = self._scan, self._dialect
        end = yield from scan.sees_any(self._ends)
        if self._mends and not self._quotes.in_code:
            return bool(end or (yield from scan.sees(dialect.message_start)))
        follows = (*self._ends, dialect.message_start, dialect.calls.sign, dialect.calls.head)
        markup = filter(first_word, follows)
        return end is not None and (yield from scan.ends_or_sees(markup, end.length))

    def _message_start(self) -> Reading[None]:
        scan, dialect, calls = self._scan, self._dialect, self._dialect.calls
        while (yield from scan.skip(dialect.message_start)):
            pass
        self._is_final = bool((yield from scan.sees(dialect.final_sign)))
        addressed = (calls.address + calls.sign, calls.address + calls.head)
        if calls.address and not self._is_final and (yield from scan.sees_any(addressed)):
            yield from scan.skip(calls.address)
        if self._has_tools and not calls.sign and (yield from self._calls()):
            return
        headers = (*dialect.text_headers, *misspellings(dialect.text_header))
        if (yield from scan.skip(*headers)):
            yield from scan.skip(*MARKER.findall(dialect.text_header))
        elif scan.cut and dialect.text_headers:
            # Half a header is not text.
            scan.take(scan.pending_chars)
        yield from self._doubtful_calls()

    def _calls(self) -> Reading[bool]:
        """False if nothing was taken."""
        scan, dialect = self._scan, self._dialect
        try:
            yield from self._groups.read(self)
        except BrokenGroupError as error:
            return (yield from self._broken(error))
        yield from self._groups.skip_leftovers(self)
        if scan.cut and dialect.calls.closer.strip().startswith(scan.pending().strip()):
            scan.take(scan.pending_chars)
        return True

    def _broken(self, error: BrokenGroupError) -> Reading[bool]:
        scan, dialect, call = self._scan, self._dialect, error.call
        # Nothing may follow half a call: on every protocol, that would pass it off as whole.
        is_half = error.started or (scan.cut and dialect.calls.sign)
        # If its header addresses the message to a tool, it is not for the user.
        is_header = dialect.text_headers and not dialect.calls.sign
        if not (is_half or (is_header and call.tool not in (None, *_SPEAKERS))):
            if call.tool and not self._quotes.in_sentence:
                self.add_slip(call)
            return self._settle(error.taken)
        self.add_slip(BrokenCall("cut_off", call.tool) if scan.cut else call)
        yield from scan.until(() if is_half else stops_of(self._ends))
        self.whole = False
        return True

    def _doubtful_calls(self) -> Reading[bool]:
        if not (self._has_tools and self._mends and (yield from self._groups.may_start())):
            return False
        if self._quotes.in_code:
            return False
        if (yield from self._scan.sees(self._dialect.calls.sign)):
            return False
        if self._is_final and self._is_in_final((yield from self._scan.gap())):
            return False
        starts_reply = not self._quotes.last
        found = yield from self._groups.try_doubtful(self, starts_reply=starts_reply)
        is_taken = self._settle(found)
        if isinstance(found, BufferedCalls):
            yield from self._groups.skip_leftovers(self)
        return is_taken

    def _settle(self, found: BufferedCalls | str) -> bool:
        if isinstance(found, BufferedCalls):
            found.play(self)
        elif found:
            self._show(found)
        return bool(found)

    def _stray(self) -> Reading[bool]:
        scan, thinking, calls = self._scan, self._dialect.thinking, self._dialect.calls
        strays = []
        if thinking and not self._has_shown_thinking:
            strays += [f"{thinking.open} {thinking.close}", thinking.close]
        # After a bracket, it ends a call that could not be read.
        if self._has_tools and not (self._has_shown_call or self._quotes.last in ("}", ")", "]")):
            strays += MARKER.findall(calls.ending)[-1:]
        may_be_stray = self._mends and not (self._quotes.in_code or self._quotes.in_sentence)
        if may_be_stray and (yield from scan.skip(*strays)):
            self.add_slip(Repair("stray_marker"))
            if not self._quotes.last:
                self.prose.marker()
            return True
        if thinking and (yield from scan.sees(thinking.open)):
            self._has_shown_thinking = True
        return False


def _call_words(dialect: Dialect) -> tuple[str, ...]:
    """What shows, in running text, that a call or a part of one is there."""
    own = dialect.calls
    words = [*MARKER.findall(own.head), *MARKER.findall(own.ending)[-1:]]
    words.append(first_word(own.arguments.open))
    for syntax in (own, *dialect.siblings):
        words += [first_word(syntax.sign), first_word(syntax.head)]
    return tuple(filter(is_marked, words))
