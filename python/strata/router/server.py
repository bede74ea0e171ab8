"""The router's start and end."""

import asyncio
import logging
import signal
import socket
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType

from strata.api.app import create_app
from strata.api.archive import Archive
from strata.api.http_server import HttpServer
from strata.router.messages import Catalog, CommandLine
from strata.router.models import Models
from strata.router.relay import Monitors
from strata.router.routes import routes
from strata.router.shared import Sharing
from strata.router.workers import Workers
from strata.store import RecordStore
from strata.store.folders import FolderLock
from strata.system.children import prepare_to_serve
from strata.system.listener import url_of
from strata.system.signals import on_stop_signals

log = logging.getLogger(__name__)


class Router(HttpServer):
    """The first signal asks for an orderly stop. After it, SIGINT or SIGTERM ends all processes."""

    def __init__(
        self,
        models: Models,
        workers: Workers,
        archive: Archive,
        paths: list[str],
        listener: socket.socket,
    ) -> None:
        app = create_app(routes(paths), service=models, models=models, archive=archive)
        super().__init__(app, listener)
        self._models, self._workers = models, workers
        # Each worker gives its requests their grace.
        self.grace_seconds = 0
        on_stop_signals(self._signalled)

    async def opened(self) -> None:
        self._models.start()
        names = ", ".join(self._models.all) or "no models"
        log.info("serving %s at %s", names, url_of(self.listener))

    def must_stop(self) -> bool:
        self._models.pool.tick()
        return False

    async def close(self) -> None:
        log.info("stopping: ending requests and saving state")
        await self._models.pool.close()

    def _signalled(self, number: int, _frame: FrameType | None) -> None:
        # A terminal that closes may send two SIGHUPs.
        if self.should_exit and number != signal.SIGHUP:
            self._workers.kill()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self.should_exit = True


def run(command_line: CommandLine, listener: socket.socket, lock: FolderLock | None) -> None:
    prepare_to_serve()
    with ExitStack() as opened:
        sockets = Path(opened.enter_context(TemporaryDirectory(prefix="strata-")))
        sharing = opened.enter_context(closing(Sharing(sockets)))
        workers = Workers(sockets, sharing, lock, command_line.options["verbose"])
        opened.callback(lambda: asyncio.run(workers.stop()))
        # Finding a model takes llama.cpp, which stays out of this process.
        finder = workers.take()
        catalog: Catalog = finder.call("catalog", command_line, True)
        workers.give_back(finder)
        records = opened.enter_context(closing(RecordStore(catalog.settings, lock)))
        monitors = Monitors()
        models = Models(catalog, command_line, workers, monitors)
        opened.callback(models.budgets.close)
        sharing.objects |= {"records": records, "budgets": models.budgets, "monitors": monitors}
        Router(models, workers, Archive(records), catalog.routes, listener).run()
    log.info("stopped")
