"""Token ids, and a model's tokenizer as the code that does not import llama.cpp sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Logits = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Step:
    """How a reply goes on after one row of logits."""

    # Evaluated next, in one go: usually the sampled token. None at all ends the reply.
    tokens: Sequence[int] = ()
    # Set where the thinking ends among `tokens`: how many come before. A client that edits the
    # call which follows resumes from a checkpoint there.
    checkpoint_after: int | None = None


class Vocabulary(Protocol):
    """Safe to use from any thread."""

    size: int
    longest_token_bytes: int
    # Equal only where the same ids mean the same text.
    fingerprint: bytes
    # Spellings of the template's `bos_token` and `eos_token`; empty where there is none.
    bos_text: str
    eos_text: str
    # The token that every prompt starts with, if the model wants one.
    leading_token: int | None
    end_tokens: frozenset[int]
    control_tokens: Mapping[str, int]
    user_defined_tokens: Mapping[str, int]

    def tokenize(self, text: str, *, mid_text: bool = False) -> Tokens:
        """Match special tokens and add no BOS. `mid_text` omits SentencePiece's leading space."""

    def piece(self, token: int) -> bytes:
        """The token's bytes; a control token gives its spelling."""


def common_prefix(a: Tokens, b: Tokens) -> int:
    """How many leading tokens the two share."""
    length = min(len(a), len(b))
    differs = a[:length] != b[:length]
    return int(differs.argmax()) if differs.any() else length


def packed(tokens: Tokens) -> Tokens:
    """The tokens as the core wants them. Copies only if they are not so already."""
    return np.ascontiguousarray(tokens, dtype=np.int32)
