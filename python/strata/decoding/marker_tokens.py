"""A dialect's markers as one vocabulary's tokens."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from strata.dialects import Dialect
from strata.dialects.formats import MARKER, is_control
from strata.tokens import Vocabulary

Mask = NDArray[np.bool_]


class MarkerTokens:
    def __init__(self, vocabulary: Vocabulary, dialect: Dialect) -> None:
        self.vocabulary = vocabulary
        self.dialect = dialect
        self.piece = vocabulary.piece
        self.specials = specials = {**vocabulary.control_tokens, **vocabulary.user_defined_tokens}
        self.close_token = specials.get(dialect.think_close)
        # Some conversions do not mark these as ends, and the model would write the next message.
        endings = set(dialect.turn_ends) - {dialect.message_end}
        self.end_tokens = vocabulary.end_tokens | {specials[e] for e in endings if e in specials}
        # They are no text. Many conversions make a dialect's own user-defined, to have them shown.
        spellings = "\n".join(dialect.markers)
        own = (token for text, token in specials.items() if is_control(text) and text in spellings)
        self.controls = frozenset({*vocabulary.control_tokens.values(), *own} if spellings else ())
        thinking = dialect.thinking
        # A model that was trained to think has a token to start with, or else one to end with.
        tags = MARKER.findall(thinking.open) or [thinking.close] if thinking else []
        self.can_open_thinking = any(tag in specials for tag in tags)

    @cached_property
    def end_mask(self) -> Mask:
        return self.mask(*self.end_tokens)

    def mask(self, *tokens: int) -> Mask:
        allowed = np.zeros(self.vocabulary.size, np.bool_)
        allowed[list(tokens)] = True
        return allowed

    def tokenize(self, text: str) -> list[int]:
        return list(self.vocabulary.tokenize(text, mid_text=True).tolist()) if text else []

    def is_plain(self, text: str) -> bool:
        """Whether the text spells no special token."""
        return set(self.tokenize(text)).isdisjoint(self.specials.values())
