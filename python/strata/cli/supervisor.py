"""The outer process of `strata serve`. It holds the port and the cache folder, and outlives the
model's process, which llama.cpp or a GPU's driver may end at any time."""

import logging
import signal
import socket
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import Pipe
from pathlib import Path
from types import FrameType
from typing import Any

from strata.errors import StartupError
from strata.store.folders import FolderLock
from strata.system.children import fate, start_child
from strata.system.signals import STOP_SIGNALS, on_stop_signals
from strata.system.stamps import Stamp, stamp_of

log = logging.getLogger(__name__)

MAX_CRASHES = 5
CRASH_WINDOW_SECONDS = 300
# A file that has not changed for this long is taken to be whole.
SETTLE_SECONDS = 1.0


@dataclass(frozen=True)
class Loaded:
    """What the model's process reports once it is ready."""

    # The model as it was found, so that the next start serves the same one.
    options: dict[str, Any]
    stamps: dict[Path, Stamp | None]


class Supervisor:
    """The first signal asks for an orderly stop. After it, SIGINT or SIGTERM ends both processes.

    SIGHUP never does: a terminal that closes may send two, the shell's and the kernel's.
    """

    def __init__(
        self, options: dict[str, Any], listener: socket.socket, folder: FolderLock | None
    ) -> None:
        self._options, self._listener, self._folder = options, listener, folder
        self._child: subprocess.Popen[bytes] | None = None
        self._loaded: Loaded | None = None
        self._is_stopping = False

    def run(self) -> int:
        """Gives the exit status."""
        on_stop_signals(self._stop)
        crashes: list[float] = []
        while True:
            status = self._serve_once()
            is_reported = status == 1 and self._loaded is None
            if is_reported or (status == 0 and self._is_stopping):
                return status
            death = f"the model's process {fate(status)}"
            if self._is_stopping or self._loaded is None:
                raise StartupError(death)
            if self._wait_for_changed_files(self._loaded.stamps):
                continue
            now = time.monotonic()
            crashes = [at for at in crashes if now - at < CRASH_WINDOW_SECONDS] + [now]
            if len(crashes) >= MAX_CRASHES:
                minutes = CRASH_WINDOW_SECONDS // 60
                raise StartupError(
                    f"{death}; giving up after {len(crashes)} crashes in {minutes} minutes"
                )
            log.error("%s; starting it again", death)
            # A device or the memory may need a moment, and a failed start counts as a crash.
            self._pause((len(crashes) - 1) ** 2)

    def _wait_for_changed_files(self, stamps: dict[Path, Stamp | None]) -> bool:
        """False if none has changed. Otherwise that ended the process, and it was no crash."""
        has_changed = False
        while not self._is_stopping and (changed := _renew(stamps)):
            if not has_changed:
                log.warning("%s has changed; loading the model anew", changed[0])
            has_changed = True
            self._pause(SETTLE_SECONDS)
        return has_changed

    def _pause(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while time.monotonic() < until and not self._is_stopping:
            time.sleep(0.05)

    def _serve_once(self) -> int:
        # The child inherits the mask, and lifts it once it has handlers of its own.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        ours, theirs = Pipe()
        try:
            folder = self._folder.descriptors() if self._folder else []
            handed = theirs.fileno(), self._listener.fileno(), *folder
            if self._is_stopping:
                return 0
            self._child = child = start_child("strata.cli.supervised", handed)
            # The mask is this thread's alone, so a signal may have been taken by another.
            if self._is_stopping:
                child.terminate()
        finally:
            theirs.close()
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        with ours:
            with suppress(EOFError, OSError):
                # Through a pipe, since they hold the API keys.
                ours.send(self._options | self._found_before())
                self._loaded = ours.recv()
            return child.wait()

    def _found_before(self) -> dict[str, Any]:
        # A converted model goes with a cache folder that is deleted.
        if self._loaded and Path(self._loaded.options["model"]).exists():
            return self._loaded.options
        return {}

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


def _renew(stamps: dict[Path, Stamp | None]) -> list[Path]:
    """Bring the stamps up to date, and give the files that were written since."""
    now = {path: stamp for path in stamps if (stamp := stamp_of(path))}
    changed = [path for path in now if now[path] != stamps[path]]
    stamps.update(now)
    return changed
