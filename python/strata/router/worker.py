"""A worker, as the router sees it. `cli/routed.py` is the other side."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import h11

from strata.errors import StartupError, StrataError
from strata.router.messages import Greeting
from strata.system.children import fate, start_child

# Writing gigabytes of state to a slow disk takes a while.
_STOP_SECONDS = 120
# For removing a conversion that was begun.
_TIDY_SECONDS = 0.5
_READ_BYTES = 2**16


class WorkerGoneError(Exception):
    """It ended before it had answered a request in full."""


class NotListeningError(WorkerGoneError):
    """It never saw the request."""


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

    async def send(self, request: h11.Request, body: bytes) -> AsyncGenerator[h11.Event, None]:
        """The response's head, and then its data. Closing this cancels the request.

        Not through httpx, which logs an error at times when a read on such a socket is cancelled.
        """
        try:
            reader, writer = await asyncio.open_unix_connection(self._socket)
        except OSError as error:
            raise NotListeningError from error
        connection = h11.Connection(h11.CLIENT)
        try:
            for part in (request, h11.Data(body), h11.EndOfMessage()):
                writer.write(connection.send(part) or b"")
            while not isinstance(event := connection.next_event(), h11.EndOfMessage):
                if isinstance(event, h11.Event):
                    yield event
                else:
                    connection.receive_data(await reader.read(_READ_BYTES))
        except (OSError, h11.RemoteProtocolError) as error:
            raise WorkerGoneError from error
        finally:
            writer.transport.abort()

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
