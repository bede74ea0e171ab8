"""Token masks say which tokens may come next."""

from collections import deque
from itertools import islice
from typing import Protocol

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from strata.decoding.marker_tokens import MarkerTokens, Mask
from strata.errors import InvalidRequestError

_MOST_FORCED_TOKENS = 256


class TokenMask(Protocol):
    @property
    def is_complete(self) -> bool:
        """Whether the turn may end here."""

    def allows(self, token: int) -> bool:
        """For a token that does not end the turn. Much cheaper than `mask`."""

    def mask(self) -> Mask: ...

    def forced(self) -> list[int]:
        """The text that must come next, in the tokens that the model is likeliest to use."""

    def accept(self, token: int) -> None: ...


class GrammarMask:
    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer, markers: MarkerTokens) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        # Kept while the reply follows it, since a long constant is dear to compute.
        self._forced: deque[int] = deque()
        self._markers = markers

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_accepting()

    def after(self, text: str) -> "GrammarMask | None":
        """A copy that has read `text`, or None if the grammar does not allow it."""
        matcher = self._matcher.deep_copy()
        tokens = self._tokenizer.greedy_tokenize(text)
        if matcher.try_consume_tokens(tokens) < len(tokens):
            return None
        return GrammarMask(matcher, self._tokenizer, self._markers)

    def allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def mask(self) -> Mask:
        allowed: Mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) != 0
        self._check()
        allowed[list(self._markers.end_tokens)] = self.is_complete
        return allowed

    def forced(self) -> list[int]:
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
    """Allows only some last words, and then the end of the turn."""

    def __init__(self, text: str, markers: MarkerTokens) -> None:
        self._left = text.encode()
        self._markers = markers

    @property
    def is_complete(self) -> bool:
        return not self._left

    def allows(self, token: int) -> bool:
        piece = self._markers.piece(token)
        return bool(piece) and self._left.startswith(piece)

    def mask(self) -> Mask:
        tokens = self.forced()
        return self._markers.mask(tokens[0]) if tokens else self._markers.end_mask

    def forced(self) -> list[int]:
        return self._markers.tokenize(self._left.decode(errors="ignore"))

    def accept(self, token: int) -> None:
        self._left = self._left[len(self._markers.piece(token)) :]
