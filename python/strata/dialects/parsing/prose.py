"""Drops the white space that only frames a marker."""

from strata.dialects.parsing.scanner import Write


class Prose:
    """A run of text. Blank lines after a marker and all white space before one are framing."""

    def __init__(self, write: Write, *, after_marker: bool, marker_may_follow: bool = True) -> None:
        self._write = write
        self._after_marker = after_marker
        self._marker_may_follow = marker_may_follow
        self._space: list[str] = []

    def add(self, text: str) -> None:
        words = text.rstrip() if self._marker_may_follow else text
        if not words or (self._after_marker and words.isspace()):
            self._space.append(text)
            return
        rest = text[len(words) :]
        words = "".join(self._space) + words
        self._space = [rest]
        if self._after_marker:
            self._after_marker = False
            indent = len(words) - len(words.lstrip())
            words = words[words.rfind("\n", 0, indent) + 1 :]
        self._write(words)

    def marker(self) -> None:
        self._space.clear()
        self._after_marker = True

    def end(self) -> None:
        if not self._after_marker and (space := "".join(self._space)):
            self._write(space)
        self._space.clear()
