"""The outer process of `strata serve`. It holds the port and the cache folder, and outlives the
model's process, which llama.cpp or a GPU's driver may end at any time."""

import logging
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from types import FrameType
from typing import Any

from strata.errors import StartupError
from strata.store.folders import FolderLock
from strata.system.signals import STOP_SIGNALS, on_stop_signals

log = logging.getLogger(__name__)

MAX_CRASHES = 5
CRASH_WINDOW_SECONDS = 300
_HINTS = {
    "SIGKILL": ", as when the system runs out of memory",
    "SIGILL": ": llama.cpp may have been built for another processor, or with faulty AMX code, "
    "which --no-repack avoids",
}


class Supervisor:
    """The first signal asks for an orderly stop. After it, SIGINT or SIGTERM ends both processes.

    SIGHUP never does: a terminal that closes may send two, the shell's and the kernel's.
    """

    def __init__(
        self, options: dict[str, Any], listener: socket.socket, folder: FolderLock | None
    ) -> None:
        self._options, self._listener, self._folder = options, listener, folder
        self._child: subprocess.Popen[bytes] | None = None
        # The model as it was found, so that the next start serves the same one.
        self._found: dict[str, Any] = {}
        self._is_stopping = self._has_served = False

    def run(self) -> int:
        """Gives the exit status."""
        on_stop_signals(self._stop)
        crashes: list[float] = []
        while (status := self._serve_once()) != 0:
            is_reported = status == 1 and not self._has_served
            if is_reported:
                return status
            death = f"the model's process {_fate(status)}"
            if self._is_stopping or not self._has_served:
                raise StartupError(death)
            now = time.monotonic()
            crashes = [at for at in crashes if now - at < CRASH_WINDOW_SECONDS] + [now]
            if len(crashes) >= MAX_CRASHES:
                minutes = CRASH_WINDOW_SECONDS // 60
                raise StartupError(
                    f"{death}; giving up after {len(crashes)} crashes in {minutes} minutes"
                )
            log.error("%s; starting it again", death)
            # A device or the memory may need a moment, and a failed start counts as a crash.
            again_at = now + (len(crashes) - 1) ** 2
            while time.monotonic() < again_at and not self._is_stopping:
                time.sleep(0.05)
        return 0

    def _serve_once(self) -> int:
        # The child inherits the mask, and lifts it once it has handlers of its own.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        ours, theirs = Pipe()
        try:
            handed = theirs.fileno(), self._listener.fileno(), *self._folder_descriptor()
            if self._is_stopping:
                return 0
            command = [sys.executable, "-P", "-m", "strata.cli.worker", *map(str, handed)]
            # Or llama.cpp attaches a debugger to itself when it aborts, which can take minutes.
            environment = {"GGML_NO_BACKTRACE": "1", **os.environ}
            self._child = child = subprocess.Popen(command, pass_fds=handed, env=environment)
            # The mask is this thread's alone, so a signal may have been taken by another.
            if self._is_stopping:
                child.terminate()
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        with ours:
            with suppress(EOFError, OSError):
                # Through a pipe, since they hold the API keys.
                # A converted model goes with a cache folder that is deleted.
                is_there = self._found and Path(self._found["model"]).exists()
                ours.send(self._options | (self._found if is_there else {}))
                self._found = ours.recv()
                self._has_served = True
            return child.wait()

    def _folder_descriptor(self) -> list[int]:
        """The folder may have been deleted since it was locked."""
        if self._folder is None:
            return []
        try:
            self._folder.renew()
        except OSError:
            # The model's process will try too, and say what is wrong.
            return []
        return [self._folder.fileno()]

    def _stop(self, number: int, _frame: FrameType | None) -> None:
        if self._is_stopping and number != signal.SIGHUP:
            if self._child:
                self._child.kill()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self._is_stopping = True
        self._listener.close()
        if self._child:
            self._child.terminate()


def _fate(status: int) -> str:
    if status > 0:
        return f"ended with status {status}"
    name = signal.Signals(-status).name if -status in list(signal.Signals) else f"signal {-status}"
    return f"was ended by {name}{_HINTS.get(name, '')}"
