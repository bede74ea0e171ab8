"""The HTTP server, and an orderly end."""

import asyncio
import logging
import socket
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from litestar import Litestar

from strata.api.connections import Connection, drop_stalled
from strata.api.limits import MAX_HEADER_BYTES
from strata.system.listener import BACKLOG

# How long running requests have to finish before they are cancelled. Docker kills after 10 s.
GRACE_SECONDS = 3.0
# How long clients then have to take the error that tells them so.
FAREWELL_SECONDS = 2
# Longer than clients keep an idle connection, so that it is never closed under their next request.
KEEP_ALIVE_SECONDS = 120
# asyncio accepts this many connections before any is counted, and each takes a descriptor.
_ACCEPTED_AT_ONCE = 16


class HttpServer(uvicorn.Server, ABC):
    """`run()` serves on the socket until it must stop."""

    def __init__(self, app: Litestar, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            http=Connection,
            backlog=_ACCEPTED_AT_ONCE,
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        # Its warnings come once for each bad request, and `Connection` gives better ones.
        logging.getLogger("uvicorn.error").setLevel(logging.ERROR)
        self.listener, self._monitor = listener, app.state.service.monitor
        self.grace_seconds = GRACE_SECONDS

    @abstractmethod
    async def opened(self) -> None: ...

    @abstractmethod
    def must_stop(self) -> bool:
        """Asked ten times a second."""

    @abstractmethod
    async def close(self) -> None:
        """End the requests that are left."""

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.lifespan.state["monitor"] = self._monitor
        await super().startup([self.listener])
        # asyncio has cut the kernel's queue to the number that it accepts at once.
        self.listener.listen(BACKLOG)
        await self.opened()

    async def on_tick(self, counter: int) -> bool:
        drop_stalled(self.server_state)
        return self.must_stop() or await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        draining = asyncio.create_task(super().shutdown([self.listener]))
        await asyncio.wait([draining], timeout=self.grace_seconds * bool(self.server_state.tasks))
        await self.close()
        await asyncio.wait([draining], timeout=FAREWELL_SECONDS)
        # What is left belongs to clients that neither finish sending nor read.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await draining

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's own version raises the signal again, which makes the exit status a failure.
        yield
