"""Token masks say which tokens may come next."""

from collections import deque
from itertools import islice

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from strata.decoding.marker_tokens import MarkerTokens, Mask
from strata.dialects.formats import first_word
from strata.errors import InvalidRequestError

_MOST_FORCED_TOKENS = 256


class GrammarMask:
    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer, markers: MarkerTokens) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        # Kept while the reply follows it, since a long constant is dear to compute.
        self._forced: deque[int] = deque()
        self._markers = markers

    @property
    def is_complete(self) -> bool:
        """Whether the turn may end here."""
        return self._matcher.is_accepting()

    def after(self, text: str) -> "GrammarMask | None":
        """A copy that has read `text`, or None if the grammar does not allow it."""
        matcher = self._matcher.deep_copy()
        tokens = self._tokenizer.greedy_tokenize(text)
        if matcher.try_consume_tokens(tokens) < len(tokens):
            return None
        return GrammarMask(matcher, self._tokenizer, self._markers)

    def allows(self, token: int) -> bool:
        """For a token that does not end the turn. Much cheaper than `mask`."""
        return self._matcher.validate_tokens([token]) == 1

    def mask(self) -> Mask:
        allowed: Mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        self._check()
        allowed[list(self._markers.end_tokens)] = self.is_complete
        return allowed

    def forced(self) -> list[int]:
        """The text that must come next, in the tokens that the model is likeliest to use."""
        self._forced = self._forced or deque(self._matcher.compute_ff_tokens())
        return list(islice(self._forced, _MOST_FORCED_TOKENS))

    def accept(self, token: int) -> None:
        if self._forced and self._forced.popleft() != token:
            self._forced.clear()
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            reason = self._matcher.get_error().partition("\n")[0]
            raise InvalidRequestError(f"the reply could not be held to its schema: {reason[:200]}")


class ClosingMask:
    """Ends the turn after its one call: allows only some last words, and then the end.

    With `may_go_on`, the call's closing tags may have been part of a value. Then only the start of
    another call is kept out, and any other text lifts the mask.
    """

    def __init__(self, text: str, markers: MarkerTokens, may_go_on: bool) -> None:
        self._left = text.encode()
        self._markers = markers
        self._may_go_on, self._is_lifted = may_go_on, False
        # Since the call's tail, or since its closer.
        self._written = b""

    @property
    def is_complete(self) -> bool:
        return not self._left

    def allows(self, token: int) -> bool:
        piece = self._markers.piece(token)
        if self._is_lifted or (piece and self._left.startswith(piece)):
            return True
        return self._may_go_on and not self._starts_a_call((self._written + piece).lstrip())

    def mask(self) -> Mask:
        # It is needed only once the model has shown that the call is over.
        self._may_go_on = False
        tokens = self.forced()
        return self._markers.mask(tokens[0]) if tokens else self._markers.end_mask

    def forced(self) -> list[int]:
        return self._markers.tokenize(self._left.decode(errors="ignore"))

    def accept(self, token: int) -> None:
        piece = self._markers.piece(token)
        if self._left.startswith(piece):
            self._left = self._left.removeprefix(piece)
            self._written = self._written + piece if self._left else b""
        elif self._left or piece.strip():
            self._left, self._is_lifted = b"", True

    def _starts_a_call(self, text: bytes) -> bool:
        dialect, calls = self._markers.dialect, self._markers.dialect.calls
        if calls.separator is None:
            word = first_word(calls.sign)
        elif self._left:
            word = first_word(calls.separator + calls.head)
        else:
            word = dialect.message_end if calls.address else ""
        could_be = word.encode().startswith(text) and word not in self._markers.specials
        return bool(word and text) and (text.startswith(word.encode()) or could_be)


TokenMask = GrammarMask | ClosingMask
