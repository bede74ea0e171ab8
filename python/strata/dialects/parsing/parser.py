"""The one reply parser: text in, reasoning, visible text and calls out."""

from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import Protocol

from strata.dialects.dialect import Dialect, thinking_is_open
from strata.dialects.parsing.calls import CallReader, CallSink
from strata.dialects.parsing.prose import Prose
from strata.dialects.parsing.scanner import MalformedError, Reading, Scanner, finish
from strata.dialects.parsing.thought import Thought
from strata.dialects.schema import Schema

# Fed in place of a closing marker that is a token of its own. Decoded text cannot contain it.
CLOSE_TOKEN = "\ud800"


class Sink(CallSink, Protocol):
    def add_reasoning(self, text: str) -> None: ...

    def add_text(self, text: str) -> None: ...


class Phase(Enum):
    # The model may yet open its thinking.
    UNDECIDED = auto()
    THINKING = auto()
    ANSWERING = auto()


class ReplyParser:
    """Parses what follows `opening`. Calls are looked for only if there are `tools`.

    With `close_is_token`, only `CLOSE_TOKEN` closes the thinking. The marker spelled out of plain
    pieces is then a quotation, since that is how the model sees it in a client's text.
    """

    def __init__(
        self,
        dialect: Dialect,
        tools: Mapping[str, Schema],
        sink: Sink,
        *,
        opening: str = "",
        prefilled: bool = False,
        close_is_token: bool = False,
    ) -> None:
        self._dialect = dialect
        self._tools = tools
        self._sink = sink
        self._close = CLOSE_TOKEN if close_is_token else dialect.think_close
        self._scan = Scanner()
        self._thought: Thought | None = None
        self._ends = (dialect.message_end,) if dialect.message_end else ()
        self._openers = (dialect.calls.opener,) if tools and dialect.calls.opener else ()
        self._prose = Prose(
            sink.add_text,
            after_marker=bool(dialect.thinking) and opening.endswith(dialect.think_close),
            marker_may_follow=bool(self._openers),
        )
        if prefilled or not dialect.thinking or opening.rstrip().endswith(dialect.think_close):
            self.phase = Phase.ANSWERING
        else:
            self.phase = Phase.THINKING if thinking_is_open(dialect, opening) else Phase.UNDECIDED
        # What had already arrived behind the thinking, and behind the last call, when each ended.
        self.after_thinking = ""
        self.after_call = ""
        # False once a call has been left half-written.
        self.whole = True
        self._reading = self._read(prefilled)
        next(self._reading)

    @property
    def holds_call(self) -> bool:
        """Whether the thinking has run into what may be a call."""
        return self._thought is not None and self._thought.holds_call

    @property
    def holds_text(self) -> bool:
        """Whether the thinking has run into a call, or into the first part of a marker."""
        return self._thought is not None and self._thought.holds_text

    def feed(self, text: str) -> None:
        self._scan.feed(text)
        next(self._reading)

    def interrupt(self, accepts: Callable[[str], bool] = lambda calls: False) -> bool:
        """End the reasoning here. True if it ended with calls, and `accepts` took their text.

        Otherwise the thinking stays open, and what is fed up to its closing marker is dropped.
        """
        thought, self._thought = self._thought, None
        if thought is None:
            return False
        thought.add(self._scan.take(self._scan.pending_chars))
        calls = thought.end()
        if calls and accepts(calls):
            self.feed(self._close + calls)
            return True
        thought.prose.add(calls)
        return False

    def end(self, *, cut: bool) -> None:
        """Flush what is held back. `cut` says that the model did not end the turn itself."""
        thought = self._thought
        if thought and not self.interrupt(lambda calls: not cut):
            thought.prose.end()
        self._scan.end(cut=cut)
        finish(self._reading)

    def start_call(self, name: str) -> None:
        self._prose.marker()
        self._sink.start_call(name)

    def add_arguments(self, text: str) -> None:
        self._sink.add_arguments(text)

    def end_call(self, label: str) -> None:
        self._scan.record()
        self.after_call = self._scan.pending(len(self._dialect.calls.closer) + 1)
        self._sink.end_call(label)

    def _read(self, prefilled: bool) -> Reading[None]:
        scan, thinking = self._scan, self._dialect.thinking
        if thinking and self.phase is Phase.UNDECIDED and (yield from scan.skip(thinking.open)):
            self.phase = Phase.THINKING
        if self.phase is Phase.THINKING:
            yield from self._think()
        self.phase = Phase.ANSWERING
        if not prefilled:
            yield from self._message_start()
        while marker := (yield from scan.until(self._openers + self._ends, self._prose.add)):
            if marker in self._ends:
                scan.take(len(marker))
                yield from self._message_start()
            else:
                yield from self._calls()
        self._prose.end()

    def _think(self) -> Reading[None]:
        self._thought = Thought(self._dialect.calls, self._tools, self._sink.add_reasoning)
        close = yield from self._scan.until((self._close,), self._add_thought)
        self._scan.take(len(close))
        if thought := self._thought:
            thought.prose.add(thought.end())
            self._thought = None
        self.after_thinking = self._scan.pending()
        self._prose.marker()

    def _add_thought(self, text: str) -> None:
        if self._thought:
            self._thought.add(text)

    def _message_start(self) -> Reading[None]:
        scan, dialect = self._scan, self._dialect
        yield from scan.skip(dialect.message_start)
        if self._tools and not dialect.calls.opener:
            yield from self._calls()
        yield from scan.skip(*dialect.text_headers)
        if scan.cut and dialect.text_headers and (yield from scan.sees(dialect.text_header[:2])):
            # Half a header is not text.
            scan.take(scan.pending_chars)

    def _calls(self) -> Reading[None]:
        scan, syntax = self._scan, self._dialect.calls
        reader = CallReader(scan, syntax, self._tools, self)
        scan.record()
        try:
            yield from reader.run()
            is_unfinished = scan.cut and syntax.closer.strip().startswith(scan.pending().strip())
        except MalformedError:
            is_unfinished = scan.cut and bool(syntax.opener)
            self.whole &= not reader.started
            if not reader.started and not is_unfinished:
                self._prose.add(scan.recorded())
        scan.recorded()
        if is_unfinished:
            scan.take(scan.pending_chars)
