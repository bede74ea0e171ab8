"""llama.cpp's log: passed on to Strata's, and read for what its API does not tell."""

import ctypes
import logging
import re
import threading
from typing import Self

import llama_cpp

log = logging.getLogger(__name__)

_LEVELS = {3: logging.WARNING, 4: logging.ERROR}
# The first counts Strata's spare cells as context. The others are no fault.
_MISLEADING = re.compile(
    r"possible training context overflow|does not match expectation|sharing with layer"
    r"|has unused tensor|tensor overrides to CPU are used with mmap|Flash Attention over K/V rows"
)


class Transcript:
    """What llama.cpp logs on this thread. With `quiet`, only `--verbose` shows it."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.is_quiet = quiet
        self.lines: list[str] = []
        self.errors: list[str] = []

    def __enter__(self) -> Self:
        _listener.transcript = self
        return self

    def __exit__(self, *_: object) -> None:
        _listener.transcript = None

    @property
    def reason(self) -> str:
        """llama.cpp's own account of a failure. Its first line gives the cause."""
        return self.errors[0].split(": ", 1)[-1] if self.errors else "no reason given"


class _Listener(threading.local):
    transcript: Transcript | None = None


_listener = _Listener()


def _on_log(ggml_level: int, text: bytes, _: object) -> None:
    line, level = " ".join(text.decode(errors="replace").split()), _LEVELS.get(ggml_level)
    if not line.strip("."):
        return
    if taken := _listener.transcript:
        taken.lines.append(line)
        if level == logging.ERROR:
            taken.errors.append(line)
    if not level or (taken and taken.is_quiet) or _MISLEADING.search(line):
        level = logging.DEBUG
    # At once, since an error may be llama.cpp's last word before it aborts.
    log.log(level, "llama.cpp: %s", line)


callback = llama_cpp.llama_log_callback(_on_log)
llama_cpp.llama_log_set(callback, ctypes.c_void_p(0))
