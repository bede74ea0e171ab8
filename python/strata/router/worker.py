"""A worker, as the router sees it. `cli/routed.py` is the other side."""

import asyncio
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import httpx

from strata.errors import StartupError, StrataError
from strata.router.messages import Greeting
from strata.system.children import fate, start_child

# Writing gigabytes of state to a slow disk takes a while.
_STOP_SECONDS = 120
# For removing a conversion that was begun.
_TIDY_SECONDS = 0.5


class Worker:
    def __init__(self, greeting: Greeting, inherited: list[int]) -> None:
        """`inherited` are descriptors that it is to keep open."""
        self._pipe, theirs = Pipe()
        with theirs:
            # In a group of its own, so that a terminal's signals reach only the router.
            descriptors = [theirs.fileno(), *inherited]
            self.process = start_child("strata.cli.routed", descriptors, start_new_session=True)
        self._pipe.send(greeting)
        self._socket, self._lock = Path(greeting.socket_path), threading.Lock()
        self._threads = ThreadPoolExecutor(2, "strata-worker")
        self.ended: Future[int] = self._threads.submit(self.process.wait)
        # A connection for each request, since closing it is what cancels one.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.http = httpx.AsyncHTTPTransport(verify=False, limits=limits, uds=greeting.socket_path)

    @property
    def fate(self) -> str:
        return f"the model's process {fate(self.ended.result())}"

    def call(self, method: str, *arguments: object) -> Any:
        """Blocks. Raises what the method raised, or StartupError if the process has ended."""
        with self._lock:
            try:
                self._pipe.send((method, arguments))
                result = self._pipe.recv()
            except (EOFError, OSError):
                raise StartupError(self.fate) from None
        if isinstance(result, StrataError):
            raise result
        return result

    async def ask(self, method: str, *arguments: object) -> Any:
        return await asyncio.wrap_future(self._threads.submit(self.call, method, *arguments))

    async def stop(self, *, has_state: bool = False) -> None:
        """One that `has_state` is given the time to end its requests and save it."""
        self.process.terminate()
        ended = asyncio.shield(asyncio.wrap_future(self.ended))
        await asyncio.wait([ended], timeout=_STOP_SECONDS if has_state else _TIDY_SECONDS)
        self.process.kill()
        await ended
        self._threads.shutdown(wait=False)
        self._socket.unlink(missing_ok=True)
        with self._lock:
            self._pipe.close()
