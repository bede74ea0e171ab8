"""The reply so far: its tokens, and what they say."""

from codecs import utf_8_decode

from strata.decoding.marker_tokens import MarkerTokens
from strata.decoding.output import Output, Sampled
from strata.dialects.parsing.parser import CLOSE_TOKEN, Phase, ReplyParser
from strata.events import StopReason


class PartialReply:
    def __init__(self, parser: ReplyParser, output: Output, markers: MarkerTokens) -> None:
        self.parser = parser
        self.output = output
        self._markers = markers
        self.ids: list[int] = []
        self.reasoning_tokens = 0
        self.reasoning_closed = False
        # The reply's text for as long as it may yet open the thinking.
        self.undecided_text = ""
        self._has_end_token = False
        self._partial = b""

    @property
    def at_whole_character(self) -> bool:
        return not self._partial

    def empty_answer(self) -> str | None:
        """What follows the closed thinking, if that is no more than the start of an answer."""
        dialect, ids = self._markers.dialect, self.ids[self.reasoning_tokens :]
        if not (dialect.thinking and self.reasoning_closed and self.output.is_blank):
            return None
        pieces = b"".join(map(self._markers.piece, ids))
        written = self.parser.after_thinking + pieces.decode(errors="replace")
        frame = dialect.thinking.after_close + dialect.text_header
        return written if frame.strip().startswith(written.strip()) else None

    def add(self, token: int) -> None:
        self.ids.append(token)
        parser, phase, markers = self.parser, self.parser.phase, self._markers
        data = self._partial + markers.piece(token)
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        if token == markers.close_token and phase is Phase.THINKING:
            parser.feed(text.removesuffix(markers.dialect.think_close) + CLOSE_TOKEN)
        else:
            parser.feed(text, is_control=token in markers.controls)
        self.output.flush()
        if parser.phase is Phase.THINKING:
            self.reasoning_closed = False
            if not (self._partial or parser.holds_text):
                self.reasoning_tokens = len(self.ids)
        elif parser.phase is Phase.UNDECIDED:
            self.undecided_text += text
        elif phase is not parser.phase and phase is Phase.THINKING:
            self.reasoning_tokens, self.reasoning_closed = len(self.ids), True

    def add_end(self, token: int) -> None:
        self.ids.append(token)
        self._has_end_token = True
        self.parser.feed(self._partial.decode(errors="replace"))

    def _ending_tokens(self) -> int:
        """Those that the next prompt's tail supplies. A message's own end may be among them."""
        if not self._has_end_token:
            return 0
        dialect = self._markers.dialect
        last = b"".join(map(self._markers.piece, self.ids[self.reasoning_tokens : -1][-1:]))
        is_turn_end = dialect.message_end in dialect.turn_ends and not self.output.calls
        return 2 if is_turn_end and last == dialect.message_end.encode() else 1

    def finish(self, cut_reason: StopReason) -> Sampled:
        """`cut_reason` is for a reply that neither the model nor a stop string ended."""
        output, ended = self.output, self._has_end_token
        self.parser.end(cut=not ended)
        output.end_text()
        reason = cut_reason
        if output.stop_string is not None:
            reason = "stop_string"
        elif ended:
            reason = "tool_calls" if output.calls else "end"
        is_intact = self.parser.answer.whole and not output.withheld
        return Sampled(
            reason=reason,
            stop_string=output.stop_string,
            ids=tuple(self.ids),
            body_tokens=len(self.ids) - self._ending_tokens(),
            reasoning_tokens=self.reasoning_tokens,
            reasoning_closed=self.reasoning_closed,
            reasoning=output.reasoning,
            texts=output.texts,
            calls=tuple(output.calls),
            call_labels=tuple(output.call_labels),
            whole=reason in ("end", "tool_calls") and is_intact,
            repairs=tuple(output.repairs),
            broken_calls=tuple(output.broken_calls),
            unenforced=tuple(output.unenforced),
        )
