"""Refuses text that cannot fit the context, before megabytes of it are tokenized.

The count in such an error is an estimate from the text's start.
"""

from collections.abc import Sequence

from strata.errors import ContextOverflowError
from strata.request import Message
from strata.system.pacing import pace
from strata.template.escaping import PromptTokenizer

# Far more than a token holds on average: past this, a text is first counted in pieces.
_CHARS_PER_TOKEN = 16
_PIECE_CHARS = 16_384
# What a cut can add to the count, by splitting a token or a placeholder.
_SEAM_TOKENS = 16


def refuse_messages(messages: Sequence[Message], tokenizer: PromptTokenizer, most: int) -> None:
    """Before the template sees them. Templates may trim a text, and may drop a past turn's."""
    texts = [message.text for message in messages if message.role != "assistant"]
    if sum(map(len, texts)) > most * tokenizer.vocabulary.longest_token_bytes:
        refuse_text("".join(map(str.strip, texts)), tokenizer, most, escapes=True)


def refuse_text(text: str, tokenizer: PromptTokenizer, most: int, *, escapes: bool = False) -> None:
    """`most` is in tokens. With `escapes`, the text is counted as if it were escaped."""
    if len(text) <= max(most, 4096) * _CHARS_PER_TOKEN:
        return
    length = len(tokenizer.plain(text))
    least_tokens, tokens = length // tokenizer.vocabulary.longest_token_bytes, 0
    for start in range(0, len(text), _PIECE_CHARS):
        piece = text[start : start + _PIECE_CHARS]
        encoded = tokenizer.encode(tokenizer.escape(piece) if escapes else piece, mid_text=True)
        tokens += len(encoded.tokens)
        if max(tokens - _SEAM_TOKENS * (1 + start // _PIECE_CHARS), least_tokens) > most:
            estimate = tokens * length // len(tokenizer.plain(text[: start + _PIECE_CHARS]))
            raise ContextOverflowError(max(estimate, least_tokens), most)
    pace(len(text))
