"""The one reply parser: text in, reasoning, visible text and calls out."""

from collections.abc import Callable
from enum import Enum, auto

from strata.dialects.dialect import Dialect, Thinking, thinking_is_closed, thinking_is_open
from strata.dialects.parsing.answer import Answer
from strata.dialects.parsing.calls import Offer
from strata.dialects.parsing.scanner import Reading, Scanner, finish
from strata.dialects.parsing.sinks import Sink
from strata.dialects.parsing.thought import Thought
from strata.events import Repair

# Fed in place of a closing marker that is a token of its own. Decoded text cannot contain it.
CLOSE_TOKEN = "\ud800"


class Phase(Enum):
    # The model may yet open its thinking.
    UNDECIDED = auto()
    THINKING = auto()
    ANSWERING = auto()


class ReplyParser:
    """Parses what follows `opening`. Calls are looked for only if the offer has tools.

    With `close_is_token`, only `CLOSE_TOKEN` closes the thinking. The marker spelled out of plain
    pieces is then a quotation, since that is how the model sees it in a client's text.
    With `is_verbatim`, the visible text has a format of its own, and no slips are looked for in it.
    """

    def __init__(
        self,
        dialect: Dialect,
        offer: Offer,
        sink: Sink,
        *,
        opening: str = "",
        prefilled: bool = False,
        close_is_token: bool = False,
        is_verbatim: bool = False,
    ) -> None:
        self._dialect, self._offer, self._sink = dialect, offer, sink
        self._close = CLOSE_TOKEN if close_is_token else dialect.think_close
        self._scan = Scanner()
        self._thought: Thought | None = None
        self.answer = Answer(
            self._scan,
            dialect,
            offer,
            sink,
            after_marker=bool(dialect.thinking) and opening.endswith(dialect.think_close),
            is_verbatim=is_verbatim,
        )
        if prefilled or not dialect.thinking or thinking_is_closed(dialect, opening):
            # Where the marker ends any message, it says nothing about thinking.
            may_think = not prefilled and dialect.think_close == dialect.message_end != ""
            self.phase = Phase.UNDECIDED if may_think else Phase.ANSWERING
        else:
            self.phase = Phase.THINKING if thinking_is_open(dialect, opening) else Phase.UNDECIDED
        # What had already arrived behind the thinking when it ended.
        self.after_thinking = ""
        self._reading = self._read(prefilled, may_think_again=not (prefilled or is_verbatim))
        next(self._reading)

    @property
    def holds_call(self) -> bool:
        """Whether the thinking has run into what may be a call."""
        return self._thought is not None and self._thought.holds_call

    @property
    def holds_text(self) -> bool:
        """Whether the thinking has run into a call, or into the first part of a marker."""
        return self._thought is not None and self._thought.holds_text

    def feed(self, text: str, *, is_control: bool = False) -> None:
        self._scan.feed(text, is_control=is_control)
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
            self._sink.add_slip(Repair("call_in_thinking"))
            self.feed(self._close + calls)
            return True
        thought.prose.add(calls)
        return False

    def end(self, *, cut: bool) -> None:
        """Flush what is held back. `cut` says that the model did not end the turn itself."""
        thought = self._thought
        if thought and cut and self._scan.is_control():
            # Half a closing marker.
            self._scan.take(self._scan.pending_chars)
        if thought and not self.interrupt(lambda calls: not cut):
            thought.prose.end()
        self._scan.end(cut=cut)
        finish(self._reading)

    def _read(self, prefilled: bool, may_think_again: bool) -> Reading[None]:
        thinking = self._dialect.thinking
        if thinking and self.phase is Phase.UNDECIDED:
            if (yield from self._opens(thinking)):
                self.phase = Phase.THINKING
            elif (yield from self._scan.skip(thinking.close)):
                # Some models say so when they have nothing to think about.
                self.answer.prose.marker()
        if self.phase is Phase.THINKING:
            yield from self._think()
        self.phase = Phase.ANSWERING
        if thinking and may_think_again and (yield from self._opens(thinking)):
            self._sink.add_slip(Repair("extra_thinking"))
            yield from self._think()
            self.phase = Phase.ANSWERING
        yield from self.answer.read(prefilled=prefilled)

    def _opens(self, thinking: Thinking) -> Reading[bool]:
        yield from self._scan.skip(self._dialect.message_start)
        if (yield from self._scan.skip(thinking.open)):
            return True
        if found := (yield from self._scan.skip(*thinking.other_opens)):
            self._sink.add_slip(Repair("stray_marker"))
        return bool(found)

    def _think(self) -> Reading[None]:
        self.phase = Phase.THINKING
        self._thought = Thought(self._dialect, self._offer, self._sink.add_reasoning)
        close = yield from self._scan.until((self._close,), self._add_thought)
        self._scan.take(len(close))
        if thought := self._thought:
            thought.prose.add(thought.end())
            self._thought = None
        self.after_thinking = self._scan.pending()
        self.answer.prose.marker()

    def _add_thought(self, text: str) -> None:
        if self._thought:
            self._thought.add(text)
