"""The HTTP server, and an orderly end."""

import asyncio
import gc
import logging
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from types import FrameType

import uvicorn

from strata.api import create_app
from strata.api.limits import MAX_HEADER_BYTES
from strata.errors import EngineError
from strata.monitor import Monitor
from strata.service import Service
from strata.settings import Settings
from strata.store.folders import FolderLock
from strata.system.listener import url_of
from strata.system.signals import on_stop_signals

log = logging.getLogger(__name__)

# How long running requests have to finish before they are cancelled. Docker kills after 10 s.
GRACE_SECONDS = 3.0
# How long clients then have to take the error that tells them so.
FAREWELL_SECONDS = 2
# Longer than clients keep an idle connection, so that it is never closed under their next request.
KEEP_ALIVE_SECONDS = 120


class Server(uvicorn.Server):
    """`run()` serves on the socket until `should_exit` is set, and then closes the service."""

    def __init__(self, service: Service, listener: socket.socket) -> None:
        config = uvicorn.Config(
            create_app(service),
            # uvicorn prefers httptools where that is installed. It puts no bound on headers, and
            # drops the body of a request that offers an upgrade to HTTP/2.
            http="h11",
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            ws="none",
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._service = service
        self._listener = listener
        self.grace_seconds = GRACE_SECONDS

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([self._listener])
        log.info("serving %s at %s", self._service.model_name, url_of(self._listener))

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._service.engine.has_died

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("stopping: ending requests and saving state")
        draining = asyncio.create_task(super().shutdown([self._listener]))
        await asyncio.wait([draining], timeout=self.grace_seconds)
        await asyncio.to_thread(self._service.close)
        await asyncio.wait([draining], timeout=FAREWELL_SECONDS)
        # What is left belongs to clients that neither finish sending nor read.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await draining

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        # uvicorn's own version raises the signal again, which makes the exit status a failure.
        yield


class _StopRequest:
    """Any number of signals ask for one orderly stop. The outer process can force the end."""

    def __init__(self) -> None:
        self.made = False
        self.server: Server | None = None
        on_stop_signals(self._handle)

    def _handle(self, _number: int, _frame: FrameType | None) -> None:
        self.made = True
        if self.server:
            self.server.should_exit = True


def run(
    settings: Settings,
    listener: socket.socket,
    folder: FolderLock | None,
    loaded: Callable[[], None],
) -> None:
    """Load the model and serve until a signal to stop. For the main thread only."""
    # Set before loading, since an exception raised inside one of llama.cpp's callbacks is lost.
    stop = _StopRequest()
    log.info("loading %s", settings.model)
    with closing(Service(settings, Monitor(), folder)) as service:
        stop.server = Server(service, listener)
        # Or a full collection would stall some request to walk all that start-up has built.
        gc.freeze()
        loaded()
        if not stop.made:
            stop.server.run()
    if service.engine.has_died:
        raise EngineError("the engine's thread has died")
    log.info("stopped")
