"""The HTTP server, and an orderly end."""

import asyncio
import gc
import logging
import os
import socket
from collections.abc import Callable, Iterator, Sized
from contextlib import closing, contextmanager
from pathlib import Path

import uvicorn

from strata.api.app import create_app
from strata.api.connections import Connection, drop_stalled
from strata.api.limits import MAX_HEADER_BYTES
from strata.errors import EngineError
from strata.llama.files import ModelFiles, files_of
from strata.monitor import Monitor
from strata.service import AnyService, open_service
from strata.settings import Settings
from strata.store.folders import FolderLock
from strata.system.listener import BACKLOG, url_of
from strata.system.signals import IS_POSIX, on_stop_signals
from strata.system.stamps import Stamp

log = logging.getLogger(__name__)

# How long running requests have to finish before they are cancelled. Docker kills after 10 s.
GRACE_SECONDS = 3.0
# How long clients then have to take the error that tells them so.
FAREWELL_SECONDS = 2
# Longer than clients keep an idle connection, so that it is never closed under their next request.
KEEP_ALIVE_SECONDS = 120
# asyncio accepts this many connections before any is counted, and each takes a descriptor.
_ACCEPTED_AT_ONCE = 16


class Server(uvicorn.Server):
    """`run()` serves on the socket until `signals` has an entry, and then closes the service."""

    def __init__(
        self,
        service: AnyService,
        listener: socket.socket,
        model_files: ModelFiles | None = None,
        signals: Sized = (),
    ) -> None:
        self._model_files = model_files or ModelFiles()
        config = uvicorn.Config(
            create_app(service, self._model_files),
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
        self._service, self._listener, self._signals = service, listener, signals
        self.grace_seconds = GRACE_SECONDS

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.lifespan.state["monitor"] = self._service.monitor
        await super().startup([self._listener])
        # asyncio has cut the kernel's queue to the number that it accepts at once.
        self._listener.listen(BACKLOG)
        log.info("serving %s at %s", self._service.model_name, url_of(self._listener))

    async def on_tick(self, counter: int) -> bool:
        if self._model_files.have_changed():
            # Neither a reply nor state that the new weights had a part in may be kept.
            os._exit(1)
        drop_stalled(self.server_state)
        return (
            await super().on_tick(counter) or bool(self._signals) or self._service.engine.has_died
        )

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


def run(
    settings: Settings,
    listener: socket.socket,
    folder: FolderLock | None,
    loaded: Callable[[dict[Path, Stamp | None]], None],
) -> None:
    """Load the model and serve until a signal to stop. For the main thread only."""
    # Set before loading, since an exception raised inside one of llama.cpp's callbacks is lost.
    # Any number of signals ask for one orderly stop. The outer process can force the end.
    signals: list[int] = []
    on_stop_signals(lambda number, _frame: signals.append(number))
    log.info("loading %s", settings.model)
    # Only an outer process can load the model anew. Windows has none, and locks a mapped file.
    model_files = ModelFiles(_weight_files(settings) if IS_POSIX else ())
    with closing(open_service(settings, Monitor(), folder)) as service:
        server = Server(service, listener, model_files, signals)
        # Or a full collection would stall some request to walk all that start-up has built.
        gc.freeze()
        loaded(model_files.stamps)
        if not signals:
            server.run()
    if service.engine.has_died:
        raise EngineError("the engine's thread has died")
    log.info("stopped")


def _weight_files(settings: Settings) -> list[Path]:
    adapters = (path for path, _ in settings.lora)
    named = (settings.model, settings.mmproj, settings.spec_draft_model, *adapters)
    return [path for first in named if first for path in files_of(first)]
