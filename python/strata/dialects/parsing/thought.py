"""The text of open thinking, in which a call may be meant or only quoted."""

from strata.dialects.dialect import Dialect
from strata.dialects.formats import first_word
from strata.dialects.parsing.calls import Offer
from strata.dialects.parsing.groups import CallGroupReader
from strata.dialects.parsing.prose import Prose
from strata.dialects.parsing.scanner import Reading, Scanner, Write, finish, stops_of
from strata.dialects.parsing.sinks import BufferedCalls


class Thought:
    """Holds calls back for as long as they could be the last thing in the turn."""

    def __init__(self, dialect: Dialect, offer: Offer, write: Write) -> None:
        self.prose = Prose(write, after_marker=True)
        self._scan = Scanner()
        self._groups = CallGroupReader(self._scan, dialect, offer)
        self._sign = dialect.calls.sign if offer.tools else ""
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
        scan, stops = self._scan, stops_of([first_word(self._sign)])
        while stop := (yield from scan.until(stops, self.prose.add)):
            start, self.holds_call = scan.mark(), True
            found = yield from self._groups.try_quoted()
            if isinstance(found, BufferedCalls):
                return scan.since(start)
            self.holds_call = False
            self.prose.add(found or scan.take(len(stop)))
        return ""
