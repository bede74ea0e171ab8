"""Tokenize a rendered prompt so that only the template's own markers become special tokens.

Templates inspect content, and tokenizing field by field would change the ids at the seams. So
client strings are escaped before rendering: a placeholder goes inside each marker in them, and
the rendered text is cut there.

    client text      a</think>b
    escaped          a<{cut}/think>b
    tokenized as     "a<"  "/think>b"

A template may also complete a marker, as in `<{key}>`, or by deleting a word from its middle. Such
places get a placeholder too, and one that does not end up inside a special token cuts nothing.
"""

import re
import secrets
import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from cachetools import LRUCache, cached

from strata.images.ids import MARK, ImageSource
from strata.system.pacing import pace
from strata.tokens import Tokens, Vocabulary, common_prefix

_CACHED_CHARS = 4_000_000
# A role header is a control token and at most this many more.
_HEADER_TOKENS = 4
# In a template's source, a word that it deletes.
_DELETED = re.compile(r"""replace\(["']([^"']+)["'], *(?:""|'')\)""")


def placeholder() -> str:
    """Text that no client can guess, in digits, which survive JSON escaping and case filters."""
    return str(10**23 + secrets.randbelow(9 * 10**23))


def any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of every occurrence, overlapping ones included.

    The last group that matched is the rest of the longest spelling there.
    """
    rests = defaultdict(list)
    for spelling in sorted(spellings, reverse=True):
        rests[spelling[0]].append(re.escape(spelling[1:]))
    branches = [f"{re.escape(first)}(?=({'|'.join(rest)}))" for first, rest in rests.items()]
    return re.compile("|".join(branches) or "(?!)")


_PLACEHOLDER_CHARS = len(placeholder())


class _TagName(str):
    """A word and a placeholder. A template that looks up or compares with the word finds it."""

    def __eq__(self, other: object) -> bool:
        return other == self[:-_PLACEHOLDER_CHARS]

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self[:-_PLACEHOLDER_CHARS])


@dataclass(frozen=True, slots=True)
class Encoded:
    tokens: Tokens
    # For each flagged message, a position just before its text that no other text would move.
    flags: tuple[int, ...] = ()


class PromptTokenizer:
    def __init__(self, vocabulary: Vocabulary, markers: Iterable[str], source: str) -> None:
        self.vocabulary = vocabulary
        self._cut, self._flag = placeholder(), placeholder()
        self.special_tokens = {*vocabulary.control_tokens, *vocabulary.user_defined_tokens}
        # Other user-defined tokens are ordinary text, such as runs of spaces or HTML tags.
        in_template = (text for text in vocabulary.user_defined_tokens if text in source)
        guarded = {
            text
            for text in (*vocabulary.control_tokens, *in_template, *markers)
            if len(text.strip()) > 1
        }
        special = {
            text
            for text in guarded
            if text in vocabulary.control_tokens
            or len(vocabulary.tokenize(text, mid_text=True)) == 1
        }
        # The others are plain text to the tokenizer, and need only be hidden from the template.
        self._guarded, self._special = any_of(guarded), any_of(special)
        self._tag_names = {text.strip("</>") for text in guarded if re.fullmatch(r"</?\w+>", text)}
        self._deleted = set(map(re.escape, _DELETED.findall(source)))
        trimmed = "|".join([r"\s", *(rf"{word}\s" for word in self._deleted)])
        self._trimmed_start = re.compile(f"^(?:{trimmed})*+")
        # llama.cpp tokenizes the text between control tokens apart, so these cuts change nothing.
        self._chunk_start = any_of(
            text
            for text in special & vocabulary.control_tokens.keys()
            if text in source or text == vocabulary.eos_text
        )
        self._chunks: LRUCache[tuple[bytes, str], tuple[Tokens, int]] = LRUCache(
            _CACHED_CHARS, getsizeof=lambda entry: entry[1]
        )
        self._lock = threading.Lock()
        self._cached = cached(self._chunks, lock=self._lock)(self._entry)

    def escape(self, text: str) -> str:
        if text.removeprefix("/") in self._tag_names:
            # At its end, the placeholder leaves sorted keys in their order.
            return _TagName(text + self._cut)
        # The template may supply a marker's brackets.
        for opening, closing in (("<", ">"), ("[", "]")):
            text = self._guarded.sub(rf"\g<0>{self._cut}", opening + text + closing)[1:-1]
        if self._guarded.match(f"</{text}"):
            text = self._cut + text
        for word in self._deleted:
            # White space before the word must still be trimmed.
            text = re.sub(rf"{word}(?<=\S{word})", rf"{self._cut}\g<0>", text)
        return text

    def escape_json(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.escape(value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape_json(item) for item in value]
        return value

    def flag(self, text: str) -> str:
        """Have `encode` report where this text starts. It still trims as it did."""
        body = self._trimmed_start.sub("", text)
        return text[: len(text) - len(body)] + self._flag + body if body else text

    def plain(self, text: str) -> str:
        """Without the placeholders."""
        return text.replace(self._cut, "").replace(self._flag, "")

    def encode(
        self,
        text: str,
        *,
        mid_text: bool,
        cache_scope: bytes | None = None,
        images: ImageSource | None = None,
    ) -> Encoded:
        """With `cache_scope`, messages that were tokenized in that scope before are looked up."""
        text = self._without_needless_cuts(text)
        starts = [0, *(found.start() for found in self._chunk_start.finditer(text, 1)), len(text)]
        parts: list[Tokens] = []
        flags: list[int] = []
        length = 0
        for start, end in pairwise(starts):
            runs = text[start:end].split(self._flag)
            chunk = "".join(runs)
            is_mid_text = mid_text and start == 0
            if cache_scope is None or is_mid_text or (images and MARK.search(chunk)):
                tokens = self._tokenize(chunk, is_mid_text, images)
            else:
                tokens, _ = self._cached(cache_scope, chunk)
            for count in range(1, len(runs)):
                head = self._tokenize("".join(runs[:count]), is_mid_text, images)
                shared = common_prefix(head, tokens)
                # The header's last token may merge with another message's first characters.
                flags.append(length + (shared - 1 if shared > _HEADER_TOKENS else min(shared, 1)))
            parts.append(tokens)
            length += len(tokens)
        return Encoded(np.concatenate(parts), tuple(flags))

    def forget(self, scope: bytes) -> None:
        with self._lock:
            for key in [key for key in self._chunks if key[0] == scope]:
                del self._chunks[key]

    def _without_needless_cuts(self, text: str) -> str:
        first, *rest = parts = text.split(self._cut)
        specials = self._special.finditer("".join(parts)) if rest else ()
        inside = {at for s in specials for at in range(*s.span(s.lastindex or 0))}
        cuts = zip(accumulate(map(len, parts)), rest, strict=False)
        return first + "".join(self._cut + part if at in inside else part for at, part in cuts)

    def _tokenize(self, chunk: str, mid_text: bool, images: ImageSource | None = None) -> Tokens:
        if images is None:
            return self._tokenize_text(chunk, mid_text)
        first, *rest = MARK.split(chunk)
        parts = [self._tokenize_text(first, mid_text)]
        for digest, text in zip(rest[::2], rest[1::2], strict=True):
            parts += images.ids(digest), self._tokenize_text(text, False)
        return np.concatenate(parts)

    def _tokenize_text(self, chunk: str, mid_text: bool) -> Tokens:
        parts = []
        for index, piece in enumerate(chunk.split(self._cut)):
            pace(len(piece))
            parts.append(self.vocabulary.tokenize(piece, mid_text=mid_text or index > 0))
        return np.concatenate(parts)

    def _entry(self, scope: bytes, chunk: str) -> tuple[Tokens, int]:
        """With its size, in which the constant stands for an entry's own overhead."""
        return self._tokenize(chunk, False), len(chunk) + 200
