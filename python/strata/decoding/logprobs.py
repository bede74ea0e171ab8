"""Log-probabilities under the model's raw distribution, before any sampler or constraint."""

from codecs import getincrementaldecoder
from collections import deque
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from strata.events import Event, Logprob, ReasoningDelta, ReplyPart, TextDelta, TokenLogprobs
from strata.tokens import Logits, Vocabulary

# JSON has no minus infinity. This is what OpenAI reports in its place.
_FLOOR = -9999.0


def token_logprobs(logits: Logits, token: int, top: int, vocabulary: Vocabulary) -> TokenLogprobs:
    peak = float(logits.max())
    total = peak + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))

    def entry(token: int) -> Logprob:
        logprob = float(logits[token]) - total
        return Logprob(token, vocabulary.piece(token), logprob if logprob > _FLOOR else _FLOOR)

    top = min(top, len(logits))
    best = np.argpartition(logits, -top)[-top:].tolist() if top else []
    alternatives = sorted(map(entry, best), key=lambda entry: (-entry.logprob, entry.token))
    return TokenLogprobs(entry(token), tuple(alternatives))


class LogprobLabeller:
    """Stands between a reply and its client, and says which part of the reply each token spells.

    The parser holds text back and drops markers, so an entry waits until a delta shows its text.
    """

    def __init__(self, emit: Callable[[Event], None]) -> None:
        self._emit = emit
        self._decode = getincrementaldecoder("utf-8")("replace").decode
        # Each with the place of its first character, and the place after its last.
        self._waiting: deque[tuple[TokenLogprobs, int, int]] = deque()
        # What follows the last delta, and the place where that starts.
        self._rest, self._place = "", 0
        self._last_part: ReplyPart = "other"

    def put(self, event: Event) -> None:
        if isinstance(event, TokenLogprobs):
            start, text = self._place + len(self._rest), self._decode(event.chosen.piece)
            # Half a character goes with the other half.
            self._waiting.append((event, start, start + max(len(text), 1)))
            self._rest += text
            return
        if isinstance(event, TextDelta | ReasoningDelta):
            self._label(event.text, "text" if isinstance(event, TextDelta) else "reasoning")
        else:
            self.flush()
        self._emit(event)

    def flush(self) -> None:
        while self._waiting:
            self._emit(self._waiting.popleft()[0])
        self._rest, self._place, self._last_part = "", self._place + len(self._rest), "other"

    def _label(self, text: str, part: ReplyPart) -> None:
        # A run's first text may also occur in the markers before it.
        goes_on = part == self._last_part and self._rest.startswith(text)
        start = 0 if goes_on else self._rest.rfind(text)
        # It is not there in one piece if a marker was dropped from its middle.
        start, stop = (start, start + len(text)) if start >= 0 else (0, len(self._rest))
        while self._waiting and self._waiting[0][1] < self._place + stop:
            entry, _, end = self._waiting.popleft()
            self._emit(replace(entry, part=part) if end > self._place + start else entry)
        self._rest, self._place, self._last_part = self._rest[stop:], self._place + stop, part
