"""`strata serve` as a real process, for tests and benchmarks of start-up, signals and restarts."""

import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from threading import Thread
from typing import TypeVar

import httpx
import psutil

T = TypeVar("T")

STRATA = (sys.executable, "-m", "strata")
PATIENCE_SECONDS = 180
# One thread, and no flash attention, whose rounding is ten times coarser.
EXACT = ("--threads", "1", "--flash-attn", "off")


def wait_for(condition: Callable[[], T], what: str, seconds: float = PATIENCE_SECONDS) -> T:
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.005)
    return value


def environment(extra: Mapping[str, str] | None = None) -> dict[str, str]:
    """This process's variables, less the user's own settings for Strata."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("STRATA_")}
    return inherited | dict(extra or {})


class ServerProcess:
    def __init__(self, command: Sequence[object], env: Mapping[str, str] | None = None) -> None:
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env=environment(env),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        self.pid = self.process.pid
        self.url = ""
        self.http = httpx.Client(timeout=PATIENCE_SECONDS, trust_env=False)
        self._lines: list[str] = []
        self._reader = Thread(target=self._collect_log, daemon=True)
        self._reader.start()

    @property
    def log(self) -> str:
        return "".join(self._lines)

    @property
    def working(self) -> psutil.Process:
        """The process that runs the model: in Strata, the child."""
        outer = psutil.Process(self.pid)
        return next(iter(outer.children()), outer)

    def wait_for_log(self, pattern: str) -> re.Match[str]:
        def found() -> re.Match[str] | None:
            alive = self._reader.is_alive()
            match = re.search(pattern, self.log)
            if not match and not alive:
                raise RuntimeError(f"the server ended without logging {pattern!r}:\n{self.log}")
            return match

        return wait_for(found, f"{pattern!r} in the log")

    def wait_until_serving(self) -> None:
        self.url = self.http.base_url = self.wait_for_log(r"serving .* at (http://\S+)\n")[1]

    def stop(self, number: signal.Signals = signal.SIGTERM) -> int:
        """Send the signal, wait for the end, and give the exit status."""
        self.process.send_signal(number)
        status = self.process.wait(PATIENCE_SECONDS)
        self._reader.join()
        return status

    def kill(self) -> None:
        self.stop(signal.SIGKILL)

    def _collect_log(self) -> None:
        with self.process.stdout as output:
            for line in output:
                self._lines.append(line)


@contextmanager
def launch(
    model: Path | str,
    *flags: object,
    cache_dir: Path,
    env: Mapping[str, str] | None = None,
    command: Sequence[object] = STRATA,
) -> Iterator[ServerProcess]:
    """A server that is ready on a free loopback port. It is killed at the end unless stopped."""
    server = ServerProcess(
        [*command, "serve", "--port", 0, "--cache-dir", cache_dir, model, *flags], env
    )
    try:
        server.wait_until_serving()
        yield server
    finally:
        server.kill()
        server.http.close()
