"""Formats: the pieces of a family's syntax, as its template writes them, with slots in braces."""

import re
from functools import cache
from typing import NamedTuple

MARKER = re.compile(r"\]<\]minimax\[>\[|<[^<>{}\s]+>|\[/?[A-Z][A-Z_ ]*\]|｜DSML｜")
_SLOT = re.compile(r"\{(name|id|index|number|key|string|kind|channel|any)\}")


class Part(NamedTuple):
    """One step of a format: a word to find, or a slot to fill."""

    text: str
    is_slot: bool


def split_format(format: str) -> list[Part]:
    return [Part(text, bool(i % 2)) for i, text in enumerate(_SLOT.split(format)) if text]


@cache
def words_of(format: str) -> tuple[Part, ...]:
    """The parts between which a model may write any white space."""
    return tuple(
        Part(word, part.is_slot)
        for part in split_format(format)
        for word in part.text.replace("><", "> <").split()
    )


def first_word(format: str) -> str:
    """What to look for in running text. Empty if the format starts with a slot."""
    words = words_of(format)
    return words[0].text if words and not words[0].is_slot else ""


def is_marked(format: str) -> bool:
    """Whether it has a tag or a marker, and so would not turn up in ordinary text."""
    return "<" in format or bool(MARKER.search(format))


def is_control(marker: str) -> bool:
    """Whether only a tokenizer would spell it so. `<tool_call>` may as well be someone's XML."""
    return bool(re.search(r"<\||\|>|｜|^\[/?[A-Z]|^\]<\]", marker))


@cache
def misspellings(format: str) -> tuple[str, ...]:
    """The format with one of its parts, a marker, doubled, and then with one left out."""
    cuts = [(format[: m.start()], m[0], format[m.end() :]) for m in MARKER.finditer(format)]
    doubled = [before + marker * 2 + after for before, marker, after in cuts if before or after]
    dropped = [before + after for before, _, after in cuts]
    # Two slots in a row could not be told apart.
    return tuple(text for text in doubled + dropped if text.strip() and "}{" not in text)
