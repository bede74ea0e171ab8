"""The signals that ask the server to stop, and the wait for one that was killed."""

import errno
import signal
import time
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

IS_POSIX = hasattr(signal, "SIGHUP")
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if IS_POSIX else []))
_DYING_SECONDS = 3


def on_stop_signals(handler: Callable[[int, FrameType | None], object]) -> None:
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    # Under nohup the server is meant to outlive its terminal.
    if IS_POSIX and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        signal.signal(signal.SIGHUP, handler)


def once_freed(take: Callable[[], T]) -> T:
    """A server that was just killed holds its port and folder until its memory has been freed."""
    deadline = time.monotonic() + _DYING_SECONDS
    while True:
        try:
            return take()
        except OSError as error:
            is_held = isinstance(error, BlockingIOError) or error.errno == errno.EADDRINUSE
            if not is_held or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
