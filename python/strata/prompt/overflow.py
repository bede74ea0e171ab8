"""Refuses text that cannot fit the context, before megabytes of it are tokenized.

The count in such an error is an estimate from the text's start.
"""

from collections.abc import Callable, Sequence

from strata.errors import ContextOverflowError
from strata.pacing import pace
from strata.request import Message
from strata.template.escaping import PromptTokenizer
from strata.tokens import Vocabulary

# Far more than a token holds on average: past this, a text is only sampled before it is refused.
_CHARS_PER_TOKEN = 16
_SAMPLE_CHARS = 16_384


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
    sample_chars = max(max_tokens, 4096) * _CHARS_PER_TOKEN
    if len(text) > sample_chars:
        least_tokens = length(text) // vocabulary.longest_token_bytes
        sample = text[: _SAMPLE_CHARS if least_tokens > max_tokens else sample_chars]
        pace(len(sample))
        if max(tokens := count(sample), least_tokens) > max_tokens:
            estimate = tokens * length(text) // length(sample)
            raise ContextOverflowError(max(estimate, least_tokens), max_tokens)
        pace(len(text))
