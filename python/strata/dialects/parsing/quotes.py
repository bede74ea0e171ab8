"""Whether visible text is, at its end so far, quoting or speaking of what comes next."""

import re

_FENCE = re.compile(r"\s*(?:[-*>]\s+|\d+\.\s+)*(`{3,}(?=[^`]*$)|~{3,})(.*)")
_TICKS = re.compile(r"`+")
_LEADS_IN = re.compile(r"[\w,] +\Z|(^|[\s:\[])['\"(]\Z")


class Quotes:
    def __init__(self) -> None:
        self._line: list[str] = []
        # The line of backticks or tildes that opened the code block, if one is open.
        self.fence = ""
        # The last character that is not white space.
        self.last = ""

    def add(self, text: str) -> None:
        self.last = text.rstrip()[-1:] or self.last
        first, *later = text.split("\n")
        self._line.append(first)
        for line in later:
            self._end_line("".join(self._line))
            self._line = [line]

    @property
    def in_code(self) -> bool:
        """In a fenced block, or between backticks on this line."""
        ticks = ""
        for run in _TICKS.findall("".join(self._line)):
            ticks = "" if run == ticks else ticks or run
        return bool(self.fence) != (ticks.startswith(self.fence or "`"))

    @property
    def in_sentence(self) -> bool:
        return bool(_LEADS_IN.search("".join(self._line)[-64:]))

    def _end_line(self, line: str) -> None:
        if found := _FENCE.match(line):
            if not self.fence:
                self.fence = found[1]
            elif found[1].startswith(self.fence) and not found[2].strip():
                self.fence = ""
