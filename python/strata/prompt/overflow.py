"""Refuses text that cannot fit the context, before megabytes of it are tokenized.

The count in such an error is an estimate from the text's start.
"""

from collections.abc import Callable, Sequence

from strata.errors import ContextOverflowError
from strata.request import Message
from strata.system.pacing import pace
from strata.template.escaping import PromptTokenizer
from strata.tokens import Vocabulary

# Far more than a token holds on average: past this, a text is first counted in pieces.
_CHARS_PER_TOKEN = 16
_PIECE_CHARS = 16_384
# What a cut can add to the count, by splitting a token or a placeholder.
_SEAM_TOKENS = 16


def refuse_unrendered(
    messages: Sequence[Message], vocabulary: Vocabulary, max_tokens: int, escaper: PromptTokenizer
) -> None:
    """Before the template sees it. Templates may trim a text, and may drop a past turn's."""

    def count(sample: str) -> int:
        return len(escaper.encode(escaper.escape(sample), mid_text=True).tokens)

    texts = [message.text for message in messages if message.role != "assistant"]
    if sum(map(len, texts)) > max_tokens * vocabulary.longest_token_bytes:
        _refuse("".join(map(str.strip, texts)), vocabulary, max_tokens, count)


def refuse_rendered(
    text: str, vocabulary: Vocabulary, max_tokens: int, escaper: PromptTokenizer
) -> None:
    """`escaper` is the one whose placeholders the text holds."""

    def count(sample: str) -> int:
        return len(escaper.encode(sample, mid_text=True).tokens)

    _refuse(text, vocabulary, max_tokens, count, escaper.plain_length)


def refuse_raw(text: str, vocabulary: Vocabulary, max_tokens: int) -> None:
    _refuse(text, vocabulary, max_tokens, lambda sample: len(vocabulary.tokenize(sample)))


def _refuse(
    text: str,
    vocabulary: Vocabulary,
    max_tokens: int,
    count: Callable[[str], int],
    length: Callable[[str], int] = len,
) -> None:
    if len(text) <= max(max_tokens, 4096) * _CHARS_PER_TOKEN:
        return
    least_tokens, tokens = length(text) // vocabulary.longest_token_bytes, 0
    for start in range(0, len(text), _PIECE_CHARS):
        piece = text[start : start + _PIECE_CHARS]
        pace(len(piece))
        tokens += count(piece)
        if max(tokens - _SEAM_TOKENS * (1 + start // _PIECE_CHARS), least_tokens) > max_tokens:
            estimate = tokens * length(text) // length(text[: start + _PIECE_CHARS])
            raise ContextOverflowError(max(estimate, least_tokens), max_tokens)
    pace(len(text))
