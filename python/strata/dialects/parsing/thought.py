"""The text of open thinking, in which a call may be meant or only quoted."""

from collections.abc import Mapping

from strata.dialects.dialect import Calls
from strata.dialects.parsing.calls import CallReader, LastCall
from strata.dialects.parsing.prose import Prose
from strata.dialects.parsing.scanner import MalformedError, Reading, Scanner, Write, finish
from strata.dialects.schema import Schema


class Thought:
    """Holds calls back for as long as they could be the last thing in the turn."""

    def __init__(self, syntax: Calls, tools: Mapping[str, Schema], write: Write) -> None:
        self.prose = Prose(write, after_marker=True)
        self._syntax = syntax
        self._tools = tools
        self._scan = Scanner()
        self.holds_call = False
        self._reading = self._read()

    @property
    def holds_text(self) -> bool:
        return self.holds_call or self._scan.pending_chars > 0

    def add(self, text: str) -> None:
        self._scan.feed(text)
        next(self._reading)

    def end(self) -> str:
        """The complete calls that the thought ends with, which have not been written."""
        self._scan.end()
        return finish(self._reading)

    def _read(self) -> Reading[str]:
        scan, opener = self._scan, self._syntax.opener
        openers = (opener,) if opener and self._tools else ()
        while (yield from scan.until(openers, self.prose.add)):
            self.holds_call = True
            scan.record()
            if (yield from self._calls_end_the_text()):
                return scan.recorded()
            self.holds_call = False
            self.prose.add(scan.recorded())
        return ""

    def _calls_end_the_text(self) -> Reading[bool]:
        scan = self._scan
        try:
            while (yield from scan.has(self._syntax.opener)):
                yield from CallReader(scan, self._syntax, self._tools, LastCall()).run()
                yield from scan.space()
        except MalformedError:
            return False
        return not (yield from scan.peek())
