"""The server of one model: alone, or as a worker of the router."""

import asyncio
import gc
import logging
import os
import socket
from collections.abc import Iterator, Sized
from contextlib import closing, contextmanager
from pathlib import Path

from litestar import get
from litestar.datastructures import State

from strata.api import kinds, llama_server
from strata.api.app import create_app
from strata.api.archive import Archive
from strata.api.http_server import HttpServer
from strata.api.models import Card
from strata.errors import EngineError, OverloadedError
from strata.llama.files import ModelFiles, files_of, size_of
from strata.monitor import Monitor
from strata.monitor.stats import CacheUsage, EngineStats
from strata.service import AnyService, Service, SharedCache, open_service
from strata.settings import Settings
from strata.store.folders import FolderLock
from strata.system.children import FILE_CHANGED
from strata.system.listener import url_of
from strata.system.signals import IS_POSIX, on_stop_signals

log = logging.getLogger(__name__)


@get(["/health", "/v1/health"])
async def health(state: State) -> dict[str, str]:
    if state.service.engine.has_died:
        raise OverloadedError("the engine has stopped")
    return {"status": "ok"}


class _OneModel:
    """Requests may use any name, so any name finds it."""

    can_load = False

    def __init__(self, service: AnyService) -> None:
        self._service, weights = service, service.model.weights
        self._card = Card(
            id=service.model_name,
            kind=service.kind,
            status="loaded",
            architecture=weights.architecture,
            context_tokens=service.context_tokens,
            trained_tokens=weights.trained_tokens,
            vocabulary_size=service.model.vocabulary.size,
            sees_images=service.sees_images,
            has_template=bool(service.chat_template),
            size_bytes=size_of(service.settings.model),
            memory_bytes={name: usage.total_bytes for name, usage in service.device_usage.items()},
        )

    def cards(self) -> list[Card]:
        return [self._card]

    def card(self, name: str | None) -> Card:
        return self._card

    def watched(self) -> list[tuple[Monitor, EngineStats | None]]:
        return [(self._service.monitor, self._service.engine.stats())]

    def cache(self) -> CacheUsage:
        return self._service.engine.stats().store

    async def reload(self) -> None:
        pass


class Server(HttpServer):
    """It serves until `signals` has an entry, and then closes the service."""

    def __init__(
        self,
        service: AnyService,
        listener: socket.socket,
        model_files: ModelFiles | None = None,
        signals: Sized = (),
    ) -> None:
        self.service, self._signals = service, signals
        self.model_files, self.models = model_files or ModelFiles(), _OneModel(service)
        app = create_app(
            [health, *llama_server.ROUTES, *kinds.routes_for(service.kind)],
            service=service,
            models=self.models,
            archive=Archive(service.records) if isinstance(service, Service) else None,
            model_files=self.model_files,
        )
        super().__init__(app, listener)

    async def opened(self) -> None:
        if not self.service.settings.is_routed:
            log.info("serving %s at %s", self.service.model_name, url_of(self.listener))

    def must_stop(self) -> bool:
        if self.model_files.have_changed():
            if self.service.settings.is_routed:
                log.warning("a file of %s has changed", self.service.model_name)
            # Neither a reply nor state that the new weights had a part in may be kept.
            os._exit(FILE_CHANGED)
        if self._signals and not self.service.settings.is_routed:
            log.info("stopping: ending requests and saving state")
        return bool(self._signals) or self.service.engine.has_died

    async def close(self) -> None:
        await asyncio.to_thread(self.service.close)


@contextmanager
def loaded_server(
    settings: Settings,
    monitor: Monitor,
    cache: FolderLock | SharedCache | None,
    listener: socket.socket,
) -> Iterator[Server]:
    """Load the model. The server runs until a signal to stop. For the main thread only."""
    # Set before loading, since an exception raised inside one of llama.cpp's callbacks is lost.
    # Any number of signals ask for one orderly stop. The outer process can force the end.
    signals: list[int] = []
    on_stop_signals(lambda number, _frame: signals.append(number))
    log.info("loading %s", settings.model)
    # Only an outer process can load the model anew. Windows has none, and locks a mapped file.
    model_files = ModelFiles(_weight_files(settings) if IS_POSIX else ())
    with closing(open_service(settings, monitor, cache)) as service:
        server = Server(service, listener, model_files, signals)
        # Or a full collection would stall some request to walk all that start-up has built.
        gc.freeze()
        server.should_exit = bool(signals)
        yield server
    if service.engine.has_died:
        raise EngineError("the engine's thread has died")


def _weight_files(settings: Settings) -> list[Path]:
    adapters = (path for path, _ in settings.lora)
    named = (settings.model, settings.mmproj, settings.spec_draft_model, *adapters)
    return [path for first in named if first for path in files_of(first)]
