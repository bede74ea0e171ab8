"""A GGUF's tokenizer."""

from collections.abc import Mapping
from hashlib import blake2b
from pathlib import Path

import numpy as np

from strata.images.ids import ends_a_slice
from strata.llama.binding import TokenAttribute, Tokenizer
from strata.tokens import Tokens, Vocabulary

_SPECIAL = TokenAttribute.CONTROL | TokenAttribute.UNKNOWN | TokenAttribute.USER_DEFINED


class GgufVocabulary:
    """Has handles of its own, so a thread may still be tokenizing when the weights are freed."""

    def __init__(self, path: Path) -> None:
        self.tokenizer = tokenizer = Tokenizer(path)
        self._mid_text = Tokenizer(path, space_prefix=False) if tokenizer.is_sentencepiece else None
        self._pieces = tokenizer.pieces()
        self._attributes = tokenizer.attributes()
        self.size = tokenizer.size
        self.longest_token_bytes = max(map(len, self._pieces))
        self.end_tokens = tokenizer.end_tokens()
        self.suppressed_tokens = tokenizer.suppressed_tokens()
        self.leading_token = tokenizer.bos if tokenizer.adds_bos else None
        self.bos_text, self.eos_text = self._text(tokenizer.bos), self._text(tokenizer.eos)
        self.control_tokens = self._having(TokenAttribute.CONTROL | TokenAttribute.UNKNOWN)
        self.user_defined_tokens = self._having(TokenAttribute.USER_DEFINED)

        digest = blake2b(b"".join(self._pieces), digest_size=16)
        digest.update(np.array([len(piece) for piece in self._pieces], np.int32).tobytes())
        digest.update(self._attributes.tobytes())
        self.fingerprint = digest.digest()

    def tokenize(self, text: str, *, mid_text: bool = False) -> Tokens:
        data = text.encode(errors="replace")
        if not mid_text or self._mid_text is None:
            return self.tokenizer.tokenize(data)
        tokens = self._mid_text.tokenize(data)
        # SentencePiece also puts a space after each special token, and those must stay.
        for index in np.flatnonzero(self._attributes[tokens] & _SPECIAL):
            if (offset := data.find(self._pieces[tokens[index]])) >= 0:
                return np.concatenate([tokens[:index], self.tokenizer.tokenize(data[offset:])])
        return tokens

    def tokenize_plainly(self, text: str, *, mid_text: bool = False) -> Tokens:
        """With no control token, whatever it spells."""
        tokenizer = (mid_text and self._mid_text) or self.tokenizer
        return tokenizer.tokenize(text.encode(errors="replace"), special=False)

    def source_of(self, tokens: Tokens) -> str:
        """A text that gives these tokens: without the spaces and the BOS that a tokenizer adds."""
        pieces = list(map(self.piece, tokens.tolist()))
        if self.piece(self.tokenize("a")[0]).startswith(b" "):
            for index in (
                0,
                *(1 + np.flatnonzero(self._attributes[tokens[:-1].clip(0)] & _SPECIAL)),
            ):
                pieces[index] = pieces[index].removeprefix(b" ")
        return b"".join(pieces[int(tokens[0] == self.leading_token) :]).decode(errors="replace")

    def piece(self, token: int) -> bytes:
        if token < 0:
            return b"<__media__>" if ends_a_slice(token) else b""
        return self._pieces[token]

    def _text(self, token: int | None) -> str:
        return "" if token is None else self._pieces[token].decode(errors="replace")

    def _having(self, attributes: TokenAttribute) -> Mapping[str, int]:
        tokens = np.flatnonzero(self._attributes & attributes).tolist()
        return {text: token for token in tokens if (text := self._text(token))}


def load_vocabulary(path: Path) -> Vocabulary:
    """Load a GGUF's tokenizer without its weights."""
    return GgufVocabulary(path)
