"""The reply so far: its tokens, and what they say."""

from codecs import utf_8_decode

from strata.dialects.parser import CLOSE_TOKEN, Phase, ReplyParser
from strata.events import StopReason
from strata.turn.lexicon import Lexicon
from strata.turn.transcript import Sampled, Transcript


class Draft:
    def __init__(self, parser: ReplyParser, transcript: Transcript, lexicon: Lexicon) -> None:
        self.parser = parser
        self.transcript = transcript
        self._lexicon = lexicon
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

    def add(self, token: int) -> None:
        self.ids.append(token)
        parser, phase = self.parser, self.parser.phase
        data = self._partial + self._lexicon.piece(token)
        text, used = utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        if phase is Phase.UNDECIDED:
            self.undecided_text += text
        elif phase is Phase.THINKING and token == self._lexicon.close_token:
            text = text.removesuffix(self._lexicon.dialect.think_close) + CLOSE_TOKEN
        parser.feed(text)
        if parser.phase is Phase.THINKING:
            if not (self._partial or parser.holds_text):
                self.reasoning_tokens = len(self.ids)
            return
        self.transcript.send_arguments()
        if phase is Phase.THINKING:
            self.reasoning_tokens, self.reasoning_closed = len(self.ids), True

    def add_end(self, token: int) -> None:
        self.ids.append(token)
        self._has_end_token = True
        self.parser.feed(self._partial.decode(errors="replace"))

    def finish(self, cut_reason: StopReason) -> Sampled:
        """`cut_reason` is for a reply that neither the model nor a stop string ended."""
        transcript, ended = self.transcript, self._has_end_token
        self.parser.end(cut=not ended)
        transcript.end_text()
        reason = cut_reason
        if transcript.stop_string is not None:
            reason = "stop_string"
        elif ended:
            reason = "tool_calls" if transcript.calls else "end"
        is_intact = self.parser.whole and not transcript.withheld
        return Sampled(
            reason=reason,
            stop_string=transcript.stop_string,
            ids=tuple(self.ids),
            body_tokens=len(self.ids) - ended,
            reasoning_tokens=self.reasoning_tokens,
            reasoning_closed=self.reasoning_closed,
            reasoning=transcript.reasoning,
            texts=transcript.texts,
            calls=tuple(transcript.calls),
            call_labels=tuple(transcript.call_labels),
            whole=reason in ("end", "tool_calls") and is_intact,
        )
