"""Stop strings, which may arrive in any number of pieces, and limits on lines."""

from collections.abc import Sequence
from time import monotonic

from strata.request import LineLimits


class StopStrings:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found: str | None = None

    def pass_on(self, text: str) -> str:
        """The text that can no longer be part of a stop string."""
        text, self._held = self._held + text, ""
        # The one that is complete first wins, however the text was cut.
        hits = [
            (text.find(stop) + len(stop), -len(stop), stop) for stop in self._stops if stop in text
        ]
        if hits:
            self.found = min(hits)[2]
            return text[: text.find(self.found)]
        safe = min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, stop: str) -> int:
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)


class LineStops:
    """Ends code that is being filled in, at a line's start."""

    def __init__(self, limits: LineLimits) -> None:
        self._limits, self.has_stopped = limits, False
        self._deadline: float | None = None
        # Of the current line, while it has nothing but that. The first line is not held to any.
        self._indent: int | None = None

    def pass_on(self, text: str) -> str:
        now, limits = monotonic(), self._limits
        self._deadline = self._deadline or now + limits.seconds
        for at, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < limits.indent:
                self.has_stopped = True
                return text[:at]
            else:
                self._indent = 0 if character == "\n" else None
        self.has_stopped = limits.seconds > 0 and "\n" in text and now > self._deadline
        return text
