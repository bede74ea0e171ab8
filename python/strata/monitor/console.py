"""The log on standard error.

Clients choose some of the text in it. Every record passes through `printable`, so a line that
starts with a time was written by Strata, and nothing in it can drive the terminal.
"""

import logging
import shutil
import sys
import time
from typing import TextIO

# The `extra` of a record that the next one supersedes.
PROGRESS = {"progress": True}
# How often progress is worth a line of its own, where it cannot be redrawn.
PROGRESS_LINE_SECONDS = 10.0
ERASE_LINE = "\r\x1b[K"
_PLAIN = logging.Formatter()


def printable(text: str) -> str:
    """Spell line breaks, escapes, direction overrides and lone surrogates with backslashes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


class ConsoleHandler(logging.StreamHandler[TextIO]):
    """Redraws progress in place on a terminal, and thins it out anywhere else."""

    terminator = ""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream)
        self._terminal = stream.isatty()
        self._next_progress_line = 0.0

    def format(self, record: logging.LogRecord) -> str:
        line, progress = _text_of(record), hasattr(record, "progress")
        if self._terminal:
            # A line that wraps could not be erased.
            columns = shutil.get_terminal_size().columns
            return ERASE_LINE + (line[: columns - 1] if progress else f"{line}\n")
        if progress:
            if time.monotonic() < self._next_progress_line:
                return ""
            self._next_progress_line = time.monotonic() + PROGRESS_LINE_SECONDS
        return f"{line}\n"


def _text_of(record: logging.LogRecord) -> str:
    level = f"{record.levelname}: " if record.levelno > logging.INFO else ""
    lines = [f"{_PLAIN.formatTime(record, '%Y-%m-%d %H:%M:%S')} {level}{record.getMessage()}"]
    if record.exc_info:
        lines += [f"  | {line}" for line in _PLAIN.formatException(record.exc_info).split("\n")]
    return "\n".join(map(printable, lines))


def configure_logging(*, verbose: bool = False) -> None:
    """Strata's own lines, and only the warnings of its libraries."""
    logging.basicConfig(level=logging.WARNING, handlers=[ConsoleHandler(sys.stderr)], force=True)
    logging.getLogger("strata").setLevel(logging.DEBUG if verbose else logging.INFO)
