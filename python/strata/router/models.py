"""The models that the operator has named, and which of them a request means."""

import asyncio
import logging
from collections.abc import Callable

from msgspec.structs import replace

from strata.api.failures import UnknownModelError
from strata.api.models import Card
from strata.errors import InvalidRequestError, OverloadedError, StartupError
from strata.monitor import Monitor
from strata.monitor.stats import CacheUsage, EngineStats
from strata.router.messages import Catalog, CommandLine, Entry
from strata.router.names import loosely
from strata.router.pool import Model, Pool
from strata.router.relay import Monitors
from strata.router.workers import Workers
from strata.store import Budgets

log = logging.getLogger(__name__)


class Models:
    """It also stands in for a worker's `Service`, where `api/` checks and refuses a request."""

    can_load = True

    def __init__(
        self, catalog: Catalog, command_line: CommandLine, workers: Workers, monitors: Monitors
    ) -> None:
        self.settings = settings = catalog.settings
        self.monitor = Monitor()
        self._command_line, self._workers, self.monitors = command_line, workers, monitors
        self.budgets = Budgets(
            settings.cache_dir, settings.cache_disk_mib, settings.cache_ram_mib, self._forget
        )
        self.pool = Pool(settings, workers, self.budgets, monitors)
        self.all = {entry.card.id: Model(entry) for entry in catalog.entries}
        # Also those that a reload took out, whose worker may still be running.
        self._ever = dict(self.all)
        # For the limit on a body, which is fixed.
        self.sees_images = any(e.card.sees_images or e.needs_download for e in catalog.entries)
        self._reloading = asyncio.Lock()
        self._downloads: asyncio.Task[None] | None = None
        if (default := settings.routing.models_default) and self._find(default) is None:
            raise StartupError(f"--models-default {default!r} is no model; {self._choices}")

    @property
    def default(self) -> Model | None:
        if len(self.all) == 1:
            return next(iter(self.all.values()))
        return self._find(self.settings.routing.models_default or "")

    def named(self, name: str | None, *, or_default: bool = True) -> Model:
        may_stand_in = or_default or len(self.all) == 1
        if model := self._find(name or "") or (self.default if may_stand_in else None):
            return model
        if not name:
            raise InvalidRequestError(f"the request names no model; {self._choices}", "model")
        raise UnknownModelError(f"there is no model {name!r:.100}; {self._choices}", "model")

    def cards(self) -> list[Card]:
        return [model.card for model in self.all.values()]

    def card(self, name: str | None) -> Card:
        return self.named(name).card

    def watched(self) -> list[tuple[Monitor, EngineStats | None]]:
        monitors = self.monitors
        return [
            (self.monitor, None),
            *((monitors.of(id), monitors.stats.get(id)) for id in self.all),
        ]

    def cache(self) -> CacheUsage:
        return self.budgets.usage()

    def start(self) -> None:
        self._start_downloads()
        for model in self.all.values():
            if model.entry.loads_at_start and model.entry.options:
                self.pool.load(model, may_evict=False)

    async def reload(self) -> None:
        """Read the folder and the preset again. A model that has changed or gone is unloaded."""
        async with self._reloading:
            worker = self._workers.take()
            try:
                catalog: Catalog = await worker.ask("catalog", self._command_line, False)
            finally:
                self._workers.give_back(worker)
            entries = {entry.card.id: entry for entry in catalog.entries}
            for id, model in self._ever.items():
                if model.entry != entries.get(id):
                    model.entry = entries.get(id, model.entry)
                    model.error, model.is_outdated = None, True
                    if model.run:
                        self.pool.unload(model.run, "its file or preset has changed")
            self.all = {id: self._ever.setdefault(id, Model(e)) for id, e in entries.items()}
            self._start_downloads()
            self.pool.notify()

    def _start_downloads(self) -> None:
        if self._downloads is None or self._downloads.done():
            self._downloads = asyncio.create_task(self._download())

    async def _download(self) -> None:
        """At the start, so that no request ever sets one off."""
        while model := next((one for one in self.all.values() if one.entry.needs_download), None):
            if self.pool.is_stopping:
                return
            worker, entry = self._workers.take(), model.entry
            try:
                fetched = await worker.ask("download", entry)
            except StartupError as error:
                log.warning("cannot download %s: %s", model.id, error)
                fetched = Entry(replace(entry.card, error=str(error)), None)
            if model.entry == entry:
                model.entry = fetched
            self.pool.notify()
            await worker.stop()

    def _find(self, name: str) -> Model | None:
        spellings: tuple[Callable[[str], str], ...] = (str, loosely)
        for spelt in spellings:
            for names_of in (lambda card: [card.id], lambda card: card.aliases):
                for model in self.all.values():
                    if spelt(name) in map(spelt, names_of(model.entry.card)):
                        return model
        return None

    @property
    def _choices(self) -> str:
        return f"the models are: {', '.join(self.all) or 'none'}"

    def _forget(self, id: str, scope: bytes, record_id: str) -> None:
        """On a thread that a worker's call has."""
        for run in list(self.pool.runs):
            if run.model.id == id and run.worker:
                try:
                    run.worker.call("forget", scope, record_id)
                except (OverloadedError, StartupError):
                    # It is stopping, and then holds nothing but its files.
                    run.worker.ended.result()
                    self.budgets.leave(id)
